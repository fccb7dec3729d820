// Charts of a figure for each minute.

import { card, h } from './dom.js'
import { clock } from './format.js'

/** Each point is the start of a minute, and a value. @typedef {{name: string, tone: string, points: [number, number][]}} Series */

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [600, 200, 58, 8, 22]
const MINUTE = 60_000

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: (Node | string)[]) => SVGElement} */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag)
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, String(value)))
  element.append(...children)
  return element
}

/** The least round number of which four reach `most`. @type {(most: number) => number} */
function roundStep(most) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(1, most / 4)))
  return unit * ([1, 2, 5].find((factor) => 4 * factor * unit >= most) ?? 10)
}

/**
 * @param {string} title
 * @param {'lines' | 'bars'} kind
 * @param {{from: number, minutes: number}} range
 * @param {Series[]} all
 * @param {(value: number) => string} show
 */
export function chart(title, kind, { from, minutes }, all, show) {
  const step = roundStep(Math.max(0, ...all.flatMap(({ points }) => points.map(([, value]) => value))))
  const slot = (WIDTH - LEFT) / minutes
  const x = (/** @type {number} */ time) => LEFT + slot * ((time - from) / MINUTE + 0.5)
  const y = (/** @type {number} */ value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / (4 * step))
  const grid = [0, 1, 2, 3, 4].map((place) => place * step).flatMap((value) => [
    svg('line', { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    svg('text', { x: LEFT - 8, y: y(value) + 4, 'text-anchor': 'end' }, show(value)),
  ])
  const times = [0, 1, 2, 3, 4].map((place) => from + Math.floor((place * minutes) / 5) * MINUTE)
  const axis = times.map((time) => svg('text', { x: x(time), y: HEIGHT - 4, 'text-anchor': 'middle' }, clock(time).slice(0, 5)))
  const drawn = all.map(({ name, tone, points }) => {
    const marks = points.map(([time, value]) => {
      const hint = svg('title', {}, `${clock(time).slice(0, 5)} ${name}: ${show(value)}`)
      const bar = { x: x(time) - 0.35 * slot, y: y(value), width: 0.7 * slot, height: y(0) - y(value), rx: 2 }
      return kind === 'bars' ? svg('rect', bar, hint) : svg('circle', { cx: x(time), cy: y(value), r: Math.min(3.5, slot) }, hint)
    })
    // A minute with no request breaks the line.
    const moves = points.map(([time, value], place) => `${points[place - 1]?.[0] === time - MINUTE ? 'L' : 'M'}${x(time)} ${y(value)}`)
    return svg('g', { class: tone }, svg('path', { d: kind === 'lines' ? moves.join('') : '' }), ...marks)
  })
  const picture = svg('svg', { class: 'chart', viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: 'img', 'aria-label': title }, ...grid, ...axis, ...drawn)
  return card(title, picture, all.map(({ name, tone }) => h(`span.badge.${tone}`, {}, name)))
}
