// The sandboxes as trees of forks, and one sandbox with its terminal.

import { Refusal, at, call, get, list } from './api.js'
import { badge, button, card, code, facts, faint, h, labels, link, live, refresh, stack, table } from './dom.js'
import { ago, ahead, size } from './format.js'
import { eventTable } from './overview.js'
import { terminal } from './terminal.js'

/** @typedef {import('./dom.js').Child} Child */

const PAGES = 5
/** How long a sandbox runs that is started or resumed here, in seconds. */
const TIMEOUT = 900
const HEADER = ['Sandbox', 'State', 'Template', 'Size', 'Stored', 'Started', 'Deadline', 'Metadata']

/**
 * Each sandbox under the one that it was forked from, with the lines that lead to it. A parent that is not in the list
 * still holds its children together.
 * @type {(all: any[]) => {id: string, root: string, lines: string, sandbox?: any}[]}
 */
function forest(all) {
  const byId = new Map(all.map((sandbox) => [sandbox.sandboxID, sandbox]))
  const children = Map.groupBy(all.toReversed(), (sandbox) => sandbox.parentSandboxID)
  const roots = all.map((it) => it.parentSandboxID ?? it.sandboxID).filter((id) => !byId.get(id)?.parentSandboxID)
  /** @type {(id: string, root: string, lines: string, below: string) => ReturnType<typeof forest>} */
  const grow = (id, root, lines, below) => [
    { id, root, lines, sandbox: byId.get(id) },
    ...(children.get(id) ?? []).flatMap((child, place, siblings) => {
      const isLast = place === siblings.length - 1
      return grow(child.sandboxID, root, below + (isLast ? '└─ ' : '├─ '), below + (isLast ? '   ' : '│  '))
    }),
  ]
  return [...new Set(roots)].flatMap((root) => grow(root, root, '', ''))
}

/** @type {(sandbox: any) => string} */
const shape = (sandbox) => `${sandbox.cpuCount} vCPU, ${size(sandbox.memoryMB)}`

/** @type {(sandbox: any) => string} */
const stored = ({ storedBytes }) => (storedBytes ? size(Math.ceil(storedBytes / 2 ** 20)) : '')

/** @type {(entry: ReturnType<typeof forest>[0]) => Child[]} */
function row({ id, lines, sandbox }) {
  const name = [h('span.branch', {}, lines), link(code(id), 'sandboxes', id)]
  if (!sandbox) return [name, faint('not listed'), '', '', '', '', '', '']
  const deadline = sandbox.state === 'running' ? ahead(sandbox.endAt) : faint('–')
  const template = sandbox.alias ?? sandbox.templateID
  const state = badge(sandbox.stalled ? 'stalled' : sandbox.state)
  return [name, state, template, shape(sandbox), stored(sandbox) || faint('–'), ago(sandbox.startedAt), deadline, labels(sandbox.metadata)]
}

export function sandboxes() {
  const search = /** @type {HTMLInputElement} */ (h('input', { type: 'search', placeholder: 'Filter', ariaLabel: 'Filter', oninput: refresh }))
  const template = /** @type {HTMLInputElement} */ (h('input', { value: 'base', size: 12 }))
  const start = async () => {
    const made = await call('POST', '/v2/sandboxes', { templateID: template.value.trim(), timeout: TIMEOUT })
    location.hash = at`#/sandboxes/${made.sandboxID}`
  }
  const draw = async () => {
    const [all, hasMore] = await list('/v2/sandboxes', PAGES)
    const words = (/** @type {any} */ it) => [it.sandboxID, it.alias, it.state, ...Object.entries(it.metadata).map((pair) => pair.join('='))]
    const shown = all.filter((it) => words(it).join(' ').toLowerCase().includes(search.value.trim().toLowerCase()))
    const empty = all.length ? 'No sandbox matches.' : 'There is no sandbox. Start one above, or with an SDK.'
    return [h('div.card', {}, table(HEADER, forest(shown).map(row), empty)), hasMore && faint(`These are of the newest ${all.length}.`)]
  }
  return stack(h('div.row', {}, h('h1', {}, 'Sandboxes'), search, h('label', {}, faint(' Template '), template), button('Start', start, 'primary')), live(draw))
}

/** @type {(sandbox: any) => Child} */
function actions({ sandboxID: id, state }) {
  const post = (/** @type {string} */ verb, body = {}) => call('POST', at`/sandboxes/${id}/${verb}`, body)
  const fork = async () => {
    const [{ error }] = await post('fork', { timeout: TIMEOUT })
    if (error) throw new Error(error.message)
  }
  const remove = async () => {
    if (!confirm(`Delete sandbox ${id}, with its files and its memory?`)) return
    await call('DELETE', at`/sandboxes/${id}`)
    location.hash = '#/sandboxes'
  }
  const usual = state === 'running'
    ? [button('Fork', fork), button('Pause', () => post('pause'))]
    : button('Resume', () => post('resume', { timeout: TIMEOUT }))
  return [usual, button('Delete', remove, 'bad')]
}

/** @type {(sandbox: any) => HTMLElement} */
const details = (it) =>
  facts(
    ['Template', link(it.alias ?? it.templateID, 'builds', it.templateID)],
    ['Size', `${shape(it)}, ${size(it.diskSizeMB)} disk`],
    ['Node', code(it.clientID)],
    ['Started', ago(it.startedAt)],
    ['Deadline', it.state === 'running' && `${ahead(it.endAt)}, then ${it.lifecycle.onTimeout === 'kill' ? 'deleted' : 'paused'}`],
    ['Pause', it.pauseCause && `${it.pauseCause.replace('_', ' ')}, ${it.durability}`],
    ['Stored', stored(it)],
    ['Stalled', it.stalled && h('span.bad', {}, it.stalled)],
    ['Not saved', it.durabilityError && h('span.bad', {}, it.durabilityError)],
    ['Deleted', it.expiresAt && ahead(it.expiresAt)],
    ['Metadata', labels(it.metadata)],
  )

/** @type {(id: string) => HTMLElement} */
export function sandbox(id) {
  const shell = terminal(id)
  const drawHead = async () => {
    const [it, events] = await Promise.all([
      get(at`/sandboxes/${id}`).catch((error) => (error instanceof Refusal && error.status === 404 ? error : Promise.reject(error))),
      get(at`/events?order=desc&limit=4&sandboxID=${id}`),
    ])
    const isGone = it instanceof Refusal
    shell.hidden = isGone
    return [
      h('div.row', {}, h('h1', {}, code(id), ' ', badge(isGone ? 'gone' : it.state)), !isGone && actions(it)),
      h('div.pair', {}, card('Details', isGone ? h('p.empty', {}, it.message) : details(it)), card('Events', eventTable(events, false))),
    ]
  }
  const drawFamily = async () => {
    const all = forest((await list('/v2/sandboxes', PAGES))[0])
    const root = all.find((entry) => entry.id === id)?.root
    const family = all.filter((entry) => entry.root === root)
    return family.length > 1 && card('Forks', table(HEADER, family.map(row), ''))
  }
  return stack(live(drawHead), shell, live(drawFamily))
}
