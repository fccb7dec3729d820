// Signing in, and the way between the pages.

import { Refusal, get, hasKey, setKey } from './api.js'
import { build, templates } from './builds.js'
import { faint, h, link, problem } from './dom.js'
import { fn, functions } from './functions.js'
import { overview } from './overview.js'
import { sandbox, sandboxes } from './sandboxes.js'

/** @typedef {{name: string, operator: boolean}} Tenant */

/** Each is given the rest of its path. @type {Record<string, (tenant: Tenant, ...path: string[]) => HTMLElement>} */
const PAGES = {
  overview: (tenant) => overview(tenant.operator),
  sandboxes: (_, id) => (id ? sandbox(id) : sandboxes()),
  builds: (_, template, id) => (template ? build(template, id) : templates()),
  functions: (_, name) => (name ? fn(name) : functions()),
}

/** @type {Tenant | null} */
let tenant = null

const brand = () => h('span.brand', {}, h('img', { src: '/console/icon.svg', alt: '' }), 'Hotbed')

/** @type {(...parts: HTMLElement[]) => void} */
function replacePage(...parts) {
  dispatchEvent(new Event('leave'))
  document.body.replaceChildren(...parts)
}

/** @type {(error?: unknown) => void} */
function askForKey(error) {
  tenant = null
  const input = /** @type {HTMLInputElement} */ (h('input', { type: 'password', required: true, ariaLabel: 'API key', placeholder: 'e2b_…' }))
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault()
    // A header holds nothing else.
    setKey(input.value.replace(/[^!-~]/g, ''))
    enter()
  }
  const hint = h('p.faint', {}, 'Sign in with an API key. It is kept until this tab closes.')
  const parts = [brand(), hint, error ? problem(error) : null, input, h('button.primary', {}, 'Sign in')]
  replacePage(h('form.card.stack.sign-in', { onsubmit }, parts))
  input.focus()
}

/** @type {(error?: unknown) => void} */
function signOut(error) {
  setKey(null)
  askForKey(error)
}

async function enter() {
  try {
    tenant = await get('/tenant')
    show()
  } catch (error) {
    if (!(error instanceof Refusal && error.status === 401)) askForKey(error)
  }
}

function show() {
  if (!tenant) return
  const [asked, ...rest] = new URLSearchParams(`p=${location.hash.slice(2).replaceAll('/', '&p=')}`).getAll('p')
  const name = Object.hasOwn(PAGES, asked) ? asked : 'overview'
  const title = (/** @type {string} */ page) => page[0].toUpperCase() + page.slice(1)
  const tabs = Object.keys(PAGES).map((page) => Object.assign(link(title(page), page), { ariaCurrent: page === name ? 'page' : null }))
  const leave = h('button', { onclick: () => signOut() }, 'Sign out')
  document.title = `${rest[0] || title(name)} · Hotbed`
  replacePage(h('header.top', {}, brand(), h('nav', {}, tabs), faint(tenant.name), leave), h('main'))
  document.querySelector('main')?.append(PAGES[name](tenant, ...rest))
}

addEventListener('hashchange', show)
addEventListener('refused', (event) => signOut(/** @type {CustomEvent} */ (event).detail))
if (hasKey()) enter()
else askForKey()
