// Functions, with their latencies, versions and output.

import { at, get, list } from './api.js'
import { chart } from './chart.js'
import { badge, card, code, faint, h, link, live, meter, refresh, stack, table, tiles } from './dom.js'
import { ago, clock, count, duration, percent, size } from './format.js'

const SHOWN_LINES = 200
/** How many of the list get their figures, each of which is a call. */
const MEASURED = 20
/** @type {[number, string][]} */
const PERIODS = [[15, 'Last 15 minutes'], [60, 'Last hour'], [360, 'Last 6 hours']]

/** @type {(instances: any) => number} */
const total = ({ starting, running, paused }) => starting + running + paused

export function functions() {
  const draw = async () => {
    const [all, hasMore] = await list('/functions', 5)
    const figures = await Promise.all(all.slice(0, MEASURED).map((it) => get(at`/functions/${it.name}/metrics`).catch(() => null)))
    const rows = all.map((it, place) => {
      const hour = figures[place]?.total
      return [
        [link(it.name, 'functions', it.name), ' ', it.settings.public && badge('public')],
        Object.entries(it.traffic).map(([version, share]) => h('span.label', {}, `v${version} `, faint(`${share}%`))),
        [count(total(it.instances)), faint(` of ${count(it.settings.maxInstances)}`)],
        count(it.warm),
        ...(hour ? [count(hour.requests), count(hour.errors), duration(hour.p50Ms), duration(hour.p99Ms)] : ['', '', '', '']),
      ]
    })
    const header = ['Function', 'Traffic', 'Instances', 'Warm', 'Requests, last hour', 'Errors', 'p50', 'p99']
    const empty = ['There is no function. Make one with ', code('hotbed fn deploy'), '.']
    return [h('div.card', {}, table(header, rows, empty)), hasMore && faint(`These are the newest ${all.length}.`)]
  }
  return stack(h('h1', {}, 'Functions'), live(draw))
}

/** @type {(name: string) => HTMLElement} */
export function fn(name) {
  const choices = PERIODS.map(([value, text]) => h('option', { value }, text))
  const period = /** @type {HTMLSelectElement} */ (h('select', { ariaLabel: 'Period', onchange: refresh }, choices))
  const draw = async () => {
    const [base, minutes] = [at`/functions/${name}`, Number(period.value)]
    const paths = [`/metrics?minutes=${minutes}`, '/versions', `/logs?limit=${SHOWN_LINES}`]
    const [metrics, versions, { lines }] = await Promise.all(paths.map((path) => get(base + path)))
    const { requests, errors, p50Ms, p99Ms, poolHits, poolMisses, start } = metrics.total
    /** @type {(name: string, tone: string, field: string) => import('./chart.js').Series} */
    const series = (name, tone, field) => {
      const known = metrics.minutes.filter((/** @type {any} */ minute) => minute[field])
      return { name, tone, points: known.map((/** @type {any} */ minute) => [Date.parse(minute.start), minute[field]]) }
    }
    const range = { from: Date.parse(start), minutes }
    const output = lines.map((/** @type {any} */ line) =>
      h(`div.${line.system ? 'warn' : ''}`, {}, faint(`${clock(line.timestamp)} v${line.version}  `), line.message))
    return [
      tiles(
        ['Requests', count(requests)],
        ['Errors', count(errors)],
        ['p50', duration(p50Ms)],
        ['p99', duration(p99Ms)],
        ['Instances', count(total(metrics.instances))],
        ['Pool hit rate', percent(poolHits, poolHits + poolMisses)],
      ),
      h('div.pair', {},
        chart('Latency', 'lines', range, [series('p99', 'accent', 'p99Ms'), series('p50', 'cool', 'p50Ms')], duration),
        chart('Requests a minute', 'bars', range, [series('all', 'cool', 'requests'), series('errors', 'bad', 'errors')], count),
      ),
      card('Versions', table(['Version', 'Status', 'Traffic', 'Program', 'Size', 'Instances', 'Deployed'], versions.map(versionRow), 'It has no version.')),
      card('Output', output.length ? h('div.log', {}, output) : h('p.empty', {}, 'It has printed nothing.')),
    ]
  }
  return stack(h('div.row', {}, h('h1', {}, name), period), live(draw))
}

/** @type {(version: any) => import('./dom.js').Child[]} */
const versionRow = (it) => [
  `v${it.version}`,
  badge(it.status),
  meter(it.traffic / 100, 'accent', `${it.traffic}%`),
  code(it.program.cmd ?? it.program.handler ?? ''),
  `${it.cpuCount} vCPU, ${size(it.memoryMB)}`,
  count(total(it.instances)),
  ago(it.createdAt),
]
