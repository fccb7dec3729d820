// Templates, their builds, and a build's log.

import { at, get, list } from './api.js'
import { badge, card, code, faint, h, labels, link, live, problem, stack, table } from './dom.js'
import { ago, clock, count, duration, size } from './format.js'

const PAGES = 5
const LOG_PAGE = 100
const MAX_LOG_PAGES = 20

export function templates() {
  const draw = async () => {
    const [all, hasMore] = await list('/v2/templates', PAGES)
    const rows = all.map((it) => [
      link(it.names[0] ?? it.templateID, 'builds', it.templateID),
      badge(it.buildStatus),
      `${it.cpuCount} vCPU, ${size(it.memoryMB)}`,
      count(it.buildCount),
      count(it.spawnCount),
      ago(it.updatedAt),
    ])
    const header = ['Template', 'Status', 'Size', 'Builds', 'Creates', 'Changed']
    const empty = ['There is no template. Make one with ', code('hotbed build'), ' or ', code('hotbed pull'), '.']
    return [h('div.card', {}, table(header, rows, empty)), hasMore && faint(`These are the newest ${all.length}.`)]
  }
  return stack(h('h1', {}, 'Builds'), live(draw))
}

/** A template's builds, with the log of one, or else of the newest. @type {(template: string, chosen?: string) => HTMLElement} */
export function build(template, chosen) {
  /** @type {Map<string, any[]>} */
  const logs = new Map()
  return live(async () => {
    const { names, builds } = await get(at`/templates/${template}?limit=20`)
    const id = chosen ?? builds[0]?.buildID
    const rows = builds.map((/** @type {any} */ it) => [
      it.buildID === id ? code(it.buildID) : link(code(it.buildID), 'builds', template, it.buildID),
      badge(it.status),
      it.tags.flatMap((/** @type {string} */ tag) => labels({ tag })),
      ago(it.createdAt),
      duration(it.finishedAt ? Date.parse(it.finishedAt) - Date.parse(it.createdAt) : null),
    ])
    if (!logs.has(id)) logs.set(id, [])
    const log = id && (await readLog(template, id, logs.get(id) ?? []).catch((error) => card('Log', h('p.empty', {}, error.message))))
    return [h('h1', {}, names[0] ?? template), h('div.card', {}, table(['Build', 'Status', 'Tags', 'Opened', 'Took'], rows, 'It has no build.')), log]
  })
}

/** Adds what is new to `entries`. @type {(template: string, id: string, entries: any[]) => Promise<import('./dom.js').Child>} */
async function readLog(template, id, entries) {
  for (let pages = 1; ; pages++) {
    const { logEntries, reason } = await get(at`/templates/${template}/builds/${id}/status?logsOffset=${entries.length}&limit=${LOG_PAGE}`)
    entries.push(...logEntries)
    if (logEntries.length === LOG_PAGE && pages < MAX_LOG_PAGES) continue
    const tone = (/** @type {string} */ level) => ({ error: 'bad', warn: 'warn' })[level] ?? ''
    const lines = entries.map(({ timestamp, level, message }) => h(`div.${tone(level)}`, {}, faint(`${clock(timestamp)}  `), message))
    return [reason && problem(reason.message), card('Log', lines.length ? h('div.log', {}, lines) : h('p.empty', {}, 'This build has no log.'))]
  }
}
