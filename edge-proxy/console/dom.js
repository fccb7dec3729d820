// Builds the page. Text only ever becomes text nodes.

/** @typedef {Node | string | number | null | undefined | false | Child[]} Child */

const POLL_MS = 2000
const TOAST_MS = 8000

/** @type {(children: Child[]) => (Node | string)[]} */
const flat = (children) =>
  children.flatMap((child) => {
    if (Array.isArray(child)) return flat(child)
    return child instanceof Node ? [child] : child || child === 0 ? [String(child)] : []
  })

/**
 * An element, from `tag.class.class`.
 * @param {string} name
 * @param {Record<string, unknown>} [properties]
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function h(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split('.')
  const element = Object.assign(document.createElement(tag), properties)
  element.classList.add(...classes.filter(Boolean))
  element.append(...flat(children))
  return element
}

/** @type {(...children: Child[]) => HTMLElement} */
export const stack = (...children) => h('div.stack', {}, children)

/** @type {(title: Child, body: Child, ...tools: Child[]) => HTMLElement} */
export const card = (title, body, ...tools) => h('section.card', {}, h('div.row', {}, h('h2', {}, title), tools), body)

/** @type {(...tiles: [string, Child][]) => HTMLElement} */
export const tiles = (...tiles) =>
  h('div.tiles', {}, tiles.map(([name, value]) => h('div.card.tile', {}, h('span', {}, name), h('b', {}, value))))

/** @type {(text: Child) => HTMLElement} */
export const faint = (text) => h('span.faint', {}, text)

/** @type {(text: Child, ...path: string[]) => HTMLElement} */
export const link = (text, ...path) => h('a', { href: `#/${path.map(encodeURIComponent).join('/')}` }, text)

/** @type {(text: string) => HTMLElement} */
export const code = (text) => h('code', {}, text)

/** @type {(pairs: Record<string, string>) => HTMLElement[]} */
export const labels = (pairs) =>
  Object.entries(pairs).map(([name, value]) => h('span.label', { title: `${name}=${value}` }, faint(`${name} `), value))

/** @type {Record<string, string>} */
const TONES = {
  running: 'good', ready: 'good', created: 'good', resumed: 'good',
  paused: 'cool', committed: 'cool', snapshotted: 'cool', building: 'cool', waiting: 'cool',
  cordoned: 'warn', draining: 'warn', drained: 'warn', moved: 'warn', reclaiming: 'warn', pausing: 'warn',
  stalled: 'warn',
  error: 'bad', failed: 'bad', silent: 'bad', lost: 'bad', refusing: 'bad', holding: 'bad',
}

/** @type {(word: string) => HTMLElement} */
export const badge = (word) => h(`span.badge.${TONES[word] ?? ''}`, {}, word)

/** @type {(share: number, tone: string, text: string) => Child} */
export function meter(share, tone, text) {
  const bar = h('i')
  bar.style.width = `${Math.round(100 * Math.min(1, share || 0))}%`
  return [h(`span.meter.${tone}`, {}, bar), text]
}

/** @type {(header: string[], rows: Child[][], empty: Child) => HTMLElement} */
export function table(header, rows, empty) {
  if (!rows.length) return h('p.empty', {}, empty)
  const head = h('thead', {}, h('tr', {}, header.map((name) => h('th', {}, name))))
  const body = h('tbody', {}, rows.map((row) => h('tr', {}, row.map((cell) => h('td', {}, cell)))))
  return h('div.scrolls', {}, h('table', {}, head, body))
}

/** Those with no value are left out. @type {(...facts: [string, Child][]) => HTMLElement} */
export const facts = (...facts) =>
  h('dl', {}, facts.map(([name, value]) => flat([value]).length > 0 && [h('dt', {}, name), h('dd', {}, value)]))

/** @type {(error: unknown) => HTMLElement} */
export const problem = (error) => h('p.problem', { role: 'alert' }, error instanceof Error ? error.message : String(error))

/**
 * It cannot be pressed again until its work has ended.
 * @type {(text: string, work: () => Promise<unknown>, kind?: string) => HTMLElement}
 */
export function button(text, work, kind = '') {
  const onclick = async (/** @type {Event} */ event) => {
    const pressed = /** @type {HTMLButtonElement} */ (event.currentTarget)
    pressed.disabled = true
    await work().catch((error) => {
      const toast = document.body.appendChild(h('div.toast', {}, problem(error)))
      setTimeout(() => toast.remove(), TOAST_MS)
    })
    pressed.disabled = false
    refresh()
  }
  return h(`button.${kind}`, { onclick }, text)
}

/** Has every live part drawn anew at once. */
export const refresh = () => void dispatchEvent(new Event('refresh'))

/**
 * A part of the page that is drawn again and again, until it leaves the page.
 * @type {(draw: () => Promise<Child>) => HTMLElement}
 */
export function live(draw) {
  const [shown, failure] = [stack(h('p.empty', {}, 'Loading…')), h('div', { hidden: true })]
  const keepDrawing = async () => {
    for (let isFirst = true; isFirst || shown.isConnected; isFirst = false) {
      const turn = new AbortController()
      const asked = new Promise((resolve) => addEventListener('refresh', resolve, { signal: turn.signal }))
      try {
        if (isFirst || !document.hidden) patch(shown, stack(await draw()))
        failure.hidden = true
      } catch (error) {
        if (isFirst) shown.replaceChildren()
        failure.replaceChildren(problem(error))
        failure.hidden = false
      }
      await Promise.race([asked, new Promise((resolve) => setTimeout(resolve, POLL_MS))])
      turn.abort()
    }
  }
  keepDrawing()
  return stack(failure, shown)
}

/**
 * Changes only what differs, so that the focus, a selection and a scroll position stay.
 * @type {(old: Element, fresh: Element) => void}
 */
function patch(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name)
    if (name === 'disabled' || value === old.getAttribute(name)) continue
    // The page's policy refuses a style that is set as an attribute.
    if (name === 'style' && old instanceof HTMLElement) old.style.cssText = value ?? ''
    else if (value === null) old.removeAttribute(name)
    else old.setAttribute(name, value)
  }
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) old.onclick = fresh.onclick
  const [had, has] = [[...old.childNodes], [...fresh.childNodes]]
  const follows = old.matches('.log') && old.scrollTop + old.clientHeight >= old.scrollHeight - 4
  has.forEach((node, place) => {
    const before = had[place]
    if (!before) old.append(node)
    else if (before.nodeName !== node.nodeName) before.replaceWith(node)
    else if (before instanceof Element && node instanceof Element) patch(before, node)
    else if (before.nodeValue !== node.nodeValue) before.nodeValue = node.nodeValue
  })
  had.slice(has.length).forEach((node) => node.remove())
  if (follows) old.scrollTop = old.scrollHeight
}
