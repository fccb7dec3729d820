#!/bin/bash
set -euo pipefail

awk -F, 'NR > 1 && $4 != "cancelled" { total[$2] += $3 } END { for (region in total) print region, total[region] }' \
    "$SALES" | sort -k2,2nr >totals.txt
