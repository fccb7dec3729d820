#!/bin/bash
# Harbor reads the reward from /logs/verifier.

expected='west 300
south 175
north 150
east 10'

if diff <(echo "$expected") /report/totals.txt && [[ $(stat --format %U /report/totals.txt) == analyst ]]; then
    echo 1 >/logs/verifier/reward.txt
else
    echo 0 >/logs/verifier/reward.txt
fi
