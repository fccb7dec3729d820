// Calls to the API. The key is kept for this tab alone, and in no cookie.

const KEY = 'hotbed-key'

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message)
    this.status = status
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null

/** @type {(key: string | null) => void} */
export const setKey = (key) => (key === null ? sessionStorage.removeItem(KEY) : sessionStorage.setItem(KEY, key))

/** A path in which each value stays one segment. @type {(parts: TemplateStringsArray, ...values: (string | number)[]) => string} */
export const at = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent))

/** Fails unless the reply is a success. @type {(path: string, options: RequestInit) => Promise<Response>} */
export async function send(path, options) {
  const reply = await fetch(path, { ...options, cache: 'no-store', credentials: 'omit', redirect: 'error' }).catch(() => {
    throw new Error('Hotbed cannot be reached.')
  })
  if (reply.ok) return reply
  const said = await reply.json().catch(() => ({}))
  throw new Refusal(reply.status, String(said?.message ?? `The reply was ${reply.status}.`))
}

/** @type {(method: string, path: string, body?: object) => Promise<Response>} */
async function withKey(method, path, body) {
  const headers = { 'X-API-Key': sessionStorage.getItem(KEY) ?? '' }
  return send(path, { method, headers, body: JSON.stringify(body) }).catch((error) => {
    if (error instanceof Refusal && error.status === 401) dispatchEvent(new CustomEvent('refused', { detail: error }))
    throw error
  })
}

/** @type {(method: string, path: string, body?: object) => Promise<any>} */
export async function call(method, path, body) {
  const reply = await withKey(method, path, body)
  return reply.status === 204 ? null : reply.json()
}

/** @type {(path: string) => Promise<any>} */
export const get = (path) => call('GET', path)

/** The first pages of a list, and whether it has more. @type {(path: string, pages: number) => Promise<[any[], boolean]>} */
export async function list(path, pages) {
  const [url, entries] = [new URL(path, location.origin), /** @type {any[]} */ ([])]
  while (pages-- > 0) {
    const reply = await withKey('GET', url.href)
    entries.push(...(await reply.json()))
    const next = reply.headers.get('X-Next-Token')
    if (!next) return [entries, false]
    url.searchParams.set('nextToken', next)
  }
  return [entries, true]
}
