// Figures as people read them.

/** @type {(count: number) => string} */
export const count = (count) => count.toLocaleString('en')

/** @type {(mib: number) => string} */
export const size = (mib) => (mib < 1024 ? `${mib} MiB` : `${+(mib / 1024).toFixed(1)} GiB`)

/** @type {(part: number, whole: number) => string} */
export const percent = (part, whole) => (whole ? `${Math.floor((1000 * part) / whole) / 10}%` : '–')

/** @type {(ms: number | null) => string} */
export function duration(ms) {
  if (ms === null) return '–'
  if (ms < 1000) return `${+ms.toFixed(ms < 10 ? 1 : 0)} ms`
  return ms < 120_000 ? `${+(ms / 1000).toFixed(1)} s` : span(ms)
}

/** @type {(ms: number) => string} */
function span(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000))
  if (seconds < 120) return `${seconds} s`
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} d`
}

/** @type {(time: string) => string} */
export const ago = (time) => `${span(Date.now() - Date.parse(time))} ago`

/** @type {(time: string) => string} */
export const ahead = (time) => `in ${span(Date.parse(time) - Date.now())}`

/** @type {(time: string | number) => string} */
export const clock = (time) => new Date(time).toTimeString().slice(0, 8)
