// Nodes and their memory, pools and their hit rates, and what has just happened.

import { get } from './api.js'
import { badge, card, code, faint, h, labels, link, live, meter, table, tiles } from './dom.js'
import { ago, count, percent, size } from './format.js'

const SHOWN_EVENTS = 8

/** @type {(entries: any[], field: string) => number} */
const sum = (entries, field) => entries.reduce((total, entry) => total + entry[field], 0)

/** @type {(isOperator: boolean) => HTMLElement} */
export const overview = (isOperator) =>
  live(async () => {
    const paths = ['/tenant', '/pools', `/events?order=desc&limit=${SHOWN_EVENTS}`, ...(isOperator ? ['/nodes'] : [])]
    const [{ usage }, pools, events, nodes] = await Promise.all(paths.map(get))
    const hits = sum(pools, 'hits')
    return [
      tiles(
        ['Running', count(usage.sandboxes)],
        ['Paused', count(usage.pausedSandboxes)],
        ['Warm VMs', count(sum(pools, 'warm'))],
        ['Pool hit rate', percent(hits, hits + sum(pools, 'misses'))],
        ['Stored', size(Math.ceil(usage.storedBytes / 2 ** 20))],
      ),
      nodes && card('Nodes', table(NODE_HEADER, nodes.map(nodeRow), 'No runner has reported yet.')),
      h('div.pair', {},
        card('Pools', table(['Template', 'Warm', 'Creates', 'Hit rate'], pools.map(poolRow), 'No template is ready yet.')),
        card('Events', eventTable(events, true)),
      ),
    ]
  })

const NODE_HEADER = ['Node', 'Status', 'Memory', 'Running', 'Paused', 'Warm', 'Instances', 'VMM', 'Labels']

/** @type {(node: any) => import('./dom.js').Child[]} */
function nodeRow(node) {
  const { capacityMB = 0, availableMB = 0, pressure = 'none' } = node.memory ?? {}
  const used = Math.max(0, capacityMB - availableMB)
  const memory = meter(used / capacityMB, pressure === 'none' ? 'cool' : 'warn', `${size(used)} of ${size(capacityMB)} `)
  return [
    [code(node.nodeID), h('div.faint', {}, node.address)],
    [badge(node.status), node.problem && h('div.bad', { title: node.problem }, node.problem)],
    node.memory ? [memory, pressure !== 'none' && badge(pressure)] : '–',
    [count(node.running), faint(` of ${count(node.maxSandboxes)}`)],
    count(node.paused),
    count(node.warm),
    count(node.instances),
    [node.vmm, node.emulated && h('div.faint', {}, 'emulated')],
    labels(node.labels),
  ]
}

/** @type {(pool: any) => import('./dom.js').Child[]} */
function poolRow({ templateID, name, tag, warm, size, hits, misses }) {
  return [
    [link(name ?? templateID, 'builds', templateID), tag && tag !== 'default' && faint(`:${tag}`)],
    [count(warm), faint(` of ${count(size)}`)],
    count(hits + misses),
    meter(hits / (hits + misses), 'good', percent(hits, hits + misses)),
  ]
}

/** @type {(events: any[], withSubject: boolean) => HTMLElement} */
export function eventTable(events, withSubject) {
  const rows = events.map(({ type, timestamp, data }) => {
    const subject = data.sandboxID
      ? link(code(data.sandboxID), 'sandboxes', data.sandboxID)
      : link(`build ${data.buildID.slice(0, 8)}`, 'builds', data.templateID, data.buildID)
    const why = h('span.faint', { title: data.message ?? '' }, ' ', data.reason !== 'lost' && data.reason?.replace('_', ' '))
    const what = [badge(data.reason === 'lost' ? 'lost' : type.split('.')[1]), why]
    return [what, withSubject ? subject : data.message, faint(ago(timestamp))]
  })
  return table(['Event', withSubject ? 'Of' : '', 'When'], rows, 'Nothing has happened in the last day.')
}
