// A shell in a sandbox: envd's stream, the keyboard, and the screen on the page.

import { at, get, send } from './api.js'
import { button, card, h } from './dom.js'
import { Screen } from './screen.js'

const ROWS = 24
const MAX_HISTORY = 2000
const MAX_FRAME = 4 << 20
const MAX_UNSENT = 1 << 20
const SHELL = { cmd: '/bin/bash', args: ['-i', '-l'], envs: { TERM: 'xterm-256color', LANG: 'C.UTF-8', LC_ALL: 'C.UTF-8' } }
/** @type {Record<string, string>} */
const CURSOR_KEYS = { ArrowUp: 'A', ArrowDown: 'B', ArrowRight: 'C', ArrowLeft: 'D', Home: 'H', End: 'F' }
/** @type {Record<string, string>} */
const KEYS = {
  Enter: '\r', Backspace: '\x7f', Tab: '\t', Escape: '\x1b', Insert: '\x1b[2~', Delete: '\x1b[3~', PageUp: '\x1b[5~', PageDown: '\x1b[6~',
}

/** What a key sends, unless it is the browser's. @type {(event: KeyboardEvent, screen: Screen) => string | undefined} */
function typed(event, screen) {
  const { key, shiftKey, metaKey } = event
  const [ctrl, alt] = [event.ctrlKey, event.altKey].map((isDown) => isDown && !event.getModifierState('AltGraph'))
  const copies = ctrl && key === 'c' && String(getSelection()) !== ''
  if (metaKey || copies || (ctrl && (shiftKey || key === 'v')) || (shiftKey && ['Tab', 'Insert'].includes(key))) return
  if (key in CURSOR_KEYS) return (ctrl ? '\x1b[1;5' : screen.modes.has(1) ? '\x1bO' : '\x1b[') + CURSOR_KEYS[key]
  const text = KEYS[key] ?? ([...key].length === 1 ? key : undefined)
  if (text && ctrl) return /^[ @-z]$/.test(text) ? String.fromCharCode(text.charCodeAt(0) & 31) : undefined
  return text && (alt ? `\x1b${text}` : text)
}

/** @type {(cells: import('./screen.js').Cell[], cursor: number) => HTMLElement} */
function drawRow(cells, cursor) {
  const row = h('div')
  const end = Math.max(cursor, cells.findLastIndex(({ text, style }) => text !== ' ' || style.background || style.inverse))
  /** @type {{span: HTMLElement, style: object} | null} */
  let run = null
  for (const [x, { text, style }] of cells.slice(0, end + 1).entries()) {
    const kind = `${x === cursor ? '.cursor' : ''}${cells[x + 1]?.text === '' ? '.wide' : ''}`
    if (!run || run.style !== style || kind) {
      run = { span: row.appendChild(h(`span${kind}`)), style }
      const colors = style.inverse ? [style.background ?? '#101113', style.color ?? '#dddcd8'] : [style.color, style.background]
      Object.assign(run.span.style, {
        color: colors[0], background: colors[1], fontWeight: style.bold && 'bold', opacity: style.dim && '0.6',
        fontStyle: style.italic && 'italic', textDecoration: style.underline && 'underline',
      })
    }
    run.span.textContent += text
    if (kind) run = null
  }
  return row
}

/** The messages of a Connect stream. @param {Response} reply */
async function* messages(reply) {
  const reader = /** @type {ReadableStream<Uint8Array>} */ (reply.body).getReader()
  let pending = new Uint8Array()
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const joined = new Uint8Array(pending.length + read.value.length)
    joined.set(pending)
    joined.set(read.value, pending.length)
    for (pending = joined; pending.length >= 5; ) {
      const end = 5 + new DataView(pending.buffer, pending.byteOffset).getUint32(1)
      if (end > MAX_FRAME) throw new Error('the sandbox sent a message that is too large')
      if (pending.length < end) break
      yield JSON.parse(new TextDecoder().decode(pending.subarray(5, end)))
      pending = pending.subarray(end)
    }
  }
}

/** Runs a shell in `view` until it ends or the page is left, and says how it ended. @type {(id: string, view: HTMLElement) => Promise<string>} */
async function runShell(id, view) {
  const [over, route] = [new AbortController(), { 'E2b-Sandbox-Id': id, 'E2b-Sandbox-Port': '49983', 'X-Access-Token': '' }]
  const [history, shown, process] = [h('section'), h('section'), { pid: 0 }]
  /** @type {(method: string, body: object, keepalive?: boolean) => Promise<unknown>} */
  const tell = (method, body, keepalive) => {
    const options = { method: 'POST', headers: { ...route, 'Content-Type': 'application/json' }, keepalive }
    return send(`/process.Process/${method}`, { ...options, body: JSON.stringify({ process, ...body }) }).catch(() => {})
  }

  // One call at a time keeps the keys in order.
  let [unsent, isSending, isDue] = ['', false, false]
  const type = async (text = '') => {
    if (unsent.length < MAX_UNSENT) unsent += text
    while (unsent && process.pid && !isSending) {
      const pty = btoa(Array.from(new TextEncoder().encode(unsent), (byte) => String.fromCharCode(byte)).join(''))
      unsent = ''
      isSending = true
      await tell('SendInput', { input: { pty } })
      isSending = false
    }
  }
  const screen = new Screen(type)
  const draw = () => {
    const follows = view.scrollTop + view.clientHeight >= view.scrollHeight - 4
    history.append(...screen.history.splice(0).map((row) => drawRow(row, -1)))
    while (history.childElementCount > MAX_HISTORY) history.firstChild?.remove()
    const cursor = screen.modes.has(25) && !over.signal.aborted ? Math.min(screen.x, screen.columns - 1) : -1
    shown.replaceChildren(...screen.lines.map((row, y) => drawRow(row, y === screen.y ? cursor : -1)))
    if (follows) view.scrollTop = view.scrollHeight
    isDue = false
  }
  const fit = () => {
    const probe = view.appendChild(h('span', {}, 'x'.repeat(10)))
    const cols = Math.max(20, Math.floor(((view.clientWidth - 32) * 10) / probe.getBoundingClientRect().width) || 80)
    probe.remove()
    screen.resize(cols, ROWS)
    return { size: { cols, rows: ROWS } }
  }

  const { signal } = over
  const hangUp = () => {
    if (process.pid) tell('SendSignal', { signal: 'SIGNAL_SIGKILL' }, true)
    over.abort()
  }
  for (const leaving of ['leave', 'pagehide']) addEventListener(leaving, hangUp, { signal })
  addEventListener('resize', () => tell('Update', { pty: fit() }), { signal })
  view.addEventListener('keydown', (event) => {
    const text = typed(event, screen)
    if (!text) return
    event.preventDefault()
    view.scrollTop = view.scrollHeight
    type(text)
  }, { signal })
  view.addEventListener('paste', (event) => {
    const text = (event.clipboardData?.getData('text') ?? '').replaceAll('\x1b', '').replace(/\r?\n/g, '\r')
    type(screen.modes.has(2004) ? `\x1b[200~${text}\x1b[201~` : text)
  }, { signal })
  view.hidden = false
  view.replaceChildren(history, shown)
  view.focus()

  const [start, head, decoder] = [new Blob([JSON.stringify({ process: SHELL, pty: fit() })]), new DataView(new ArrayBuffer(5)), new TextDecoder()]
  head.setUint32(1, start.size)
  try {
    // Only now, so that what is typed meanwhile is kept.
    const { envdAccessToken, state } = await get(at`/sandboxes/${id}`)
    if (state !== 'running') throw new Error('the sandbox is paused; resume it first')
    route['X-Access-Token'] = envdAccessToken ?? ''
    const headers = { ...route, 'Content-Type': 'application/connect+json', 'Keepalive-Ping-Interval': '30' }
    for await (const { event, error } of messages(await send('/process.Process/Start', { method: 'POST', headers, body: new Blob([head, start]), signal }))) {
      if (error || event?.end) return String(error?.message ?? event.end.status)
      if (event?.start) process.pid = Number(event.start.pid)
      if (event?.data?.pty) screen.write(decoder.decode(Uint8Array.from(atob(event.data.pty), (byte) => byte.charCodeAt(0)), { stream: true }))
      screen.history.splice(0, screen.history.length - MAX_HISTORY)
      if (!isDue) requestAnimationFrame(draw)
      isDue = true
      type()
    }
    return 'the connection ended'
  } finally {
    over.abort()
    draw()
  }
}

/** @type {(id: string) => HTMLElement} */
export function terminal(id) {
  const [view, status] = [h('div.terminal', { tabIndex: 0, hidden: true, role: 'log', ariaLabel: 'Terminal' }), h('span.faint')]
  const open = button('Open a shell', async () => {
    open.hidden = true
    status.textContent = 'Shift+Tab leaves it'
    status.textContent = `Closed: ${await runShell(id, view).catch((error) => error.message)}`
    open.hidden = false
  })
  return card('Terminal', view, status, open)
}
