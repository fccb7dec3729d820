// What a terminal shows: the part of xterm that shells, pagers and editors use. A guest writes to it, so all is bounded.

/** @typedef {{color?: string, background?: string, bold?: boolean, dim?: boolean, italic?: boolean, underline?: boolean, inverse?: boolean}} Style */
/** The cell after a wide character has no text. @typedef {{text: string, style: Style}} Cell */

const COLORS = ['#101113', '#f0706b', '#62c98d', '#e3b552', '#6fa9f7', '#c98be8', '#58c4d0', '#dddcd8',
  '#74777e', '#ff948f', '#88e3ab', '#f5d07d', '#97c2ff', '#dfacf7', '#86dde6', '#ffffff']
const WIDE = /[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff00-\uff60\uffe0-\uffe6\u{20000}-\u{3fffd}\p{Emoji_Presentation}]/u
const COMBINING = /[\p{Mn}\p{Me}\p{Cf}]/u
/** What the letters from j to x draw in the graphic character set. */
const LINES = '┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│'
/** @type {Record<number, Style>} */
const SWITCHES = {
  1: { bold: true }, 2: { dim: true }, 3: { italic: true }, 4: { underline: true }, 7: { inverse: true },
  22: { bold: false, dim: false }, 23: { italic: false }, 24: { underline: false }, 27: { inverse: false },
  39: { color: undefined }, 49: { background: undefined },
}
const MAX_SEQUENCE = 64
const MAX_CELL = 16

/** @type {(index: number) => string} */
function color(index) {
  if (index < 16) return COLORS[index]
  const level = (/** @type {number} */ part) => (part % 6 ? 55 + 40 * (part % 6) : 0)
  const parts = index < 232 ? [36, 6, 1].map((unit) => level(Math.floor((index - 16) / unit))) : Array(3).fill(8 + 10 * (index - 232))
  return `rgb(${parts})`
}

export class Screen {
  /** The rows that have scrolled off, until they are taken. @type {Cell[][]} */
  history = []
  /** @type {Cell[][]} */
  lines = []
  /** The usual screen, while the other is shown. @type {Cell[][] | null} */
  usual = null
  /** @type {Style} */
  style = {}
  /** The private modes that are set. */
  modes = new Set([7, 25])
  /** What follows an escape so far. @type {string | null} */
  sequence = null
  x = 0
  y = 0
  top = 0
  bottom = 0
  columns = 0
  saved = { x: 0, y: 0 }
  drawsLines = false
  last = ' '

  /** @param {(text: string) => void} answer is given what the terminal tells a program that asks. */
  constructor(answer) {
    this.answer = answer
  }

  /** @param {number} columns @param {number} rows */
  resize(columns, rows) {
    const fit = (/** @type {Cell[][]} */ lines) =>
      Array.from({ length: rows }, (_, y) => [...(lines[y] ?? []), ...this.blank(columns)].slice(0, columns))
    Object.assign(this, { columns, top: 0, bottom: rows - 1, lines: fit(this.lines), usual: this.usual && fit(this.usual) })
    this.move(this.x, this.y)
  }

  /** @param {string} text */
  write(text) {
    for (const character of text) {
      if (character === '\x1b') this.sequence = ''
      else if (this.sequence !== null && /^[\]P_^X]/.test(this.sequence)) this.sequence = character === '\x07' ? null : this.sequence
      else if (character < ' ' || character === '\x7f') this.control(character)
      else if (this.sequence === null) this.print(character)
      else this.escape(this.sequence + character)
    }
  }

  /** @param {number} length @returns {Cell[]} */
  blank(length) {
    return Array(Math.max(0, length)).fill({ text: ' ', style: { background: this.style.background } })
  }

  /** @param {number} x @param {number} y */
  move(x, y) {
    this.x = Math.max(0, Math.min(x, this.columns - 1))
    this.y = Math.max(0, Math.min(y, this.lines.length - 1))
  }

  /** Moves the rows from `top` to the region's end up, or with a negative count down. @param {number} count @param {number} top */
  scroll(count, top = this.top) {
    for (let left = Math.min(Math.abs(count), this.bottom - top + 1); left > 0; left--) {
      const [gone] = this.lines.splice(count > 0 ? top : this.bottom, 1)
      this.lines.splice(count > 0 ? this.bottom : top, 0, this.blank(this.columns))
      if (count > 0 && top === 0 && !this.usual) this.history.push(gone)
    }
  }

  feed() {
    if (this.y === this.bottom) this.scroll(1)
    else this.y = Math.min(this.y + 1, this.lines.length - 1)
  }

  /** @param {string} character */
  print(character) {
    const before = this.lines[this.y][this.x - 1]
    if (COMBINING.test(character)) {
      if (before?.text && before.text.length < MAX_CELL) this.lines[this.y][this.x - 1] = { ...before, text: before.text + character }
      return
    }
    const text = (this.drawsLines && LINES[character.charCodeAt(0) - 0x6a]) || character
    const cells = (WIDE.test(text) ? [text, ''] : [text]).map((text) => ({ text, style: this.style }))
    if (this.x + cells.length > this.columns) {
      this.x = this.modes.has(7) ? 0 : this.columns - cells.length
      if (this.modes.has(7)) this.feed()
    }
    this.lines[this.y].splice(this.x, cells.length, ...cells)
    this.x += cells.length
    this.last = character
  }

  /** @param {string} character */
  control(character) {
    if (character === '\r') this.x = 0
    else if (character === '\b') this.move(Math.min(this.x, this.columns - 1) - 1, this.y)
    else if (character === '\t') this.move(this.x + 8 - (this.x % 8), this.y)
    else if ('\n\v\f'.includes(character)) this.feed()
  }

  /** @param {string} sequence */
  escape(sequence) {
    const isOpen = /^(\[[ -?]*|[ -/]+|[\]P_^X])$/.test(sequence)
    this.sequence = isOpen && sequence.length < MAX_SEQUENCE ? sequence : null
    if (isOpen) return
    if (sequence[0] === '[') this.command(sequence.slice(1, -1), sequence.slice(-1))
    else if (sequence[0] === '(') this.drawsLines = sequence === '(0'
    else if (sequence === '7') this.command('', 's')
    else if (sequence === '8') this.command('', 'u')
    else if (sequence === 'D') this.feed()
    else if (sequence === 'E') this.write('\r\n')
    else if (sequence === 'M' && this.y === this.top) this.scroll(-1)
    else if (sequence === 'M') this.move(this.x, this.y - 1)
    else if (sequence === 'c') this.write('\x1b[?1049;1;2004l\x1b[?7;25h\x1b(B\x1b[m\x1b[r\x1b[2J')
  }

  /** @param {string} parameters @param {string} final */
  command(parameters, final) {
    const numbers = parameters.replace('?', '').split(/[;:]+/).map((number) => Math.min(Number(number), 9999))
    if (numbers.some(Number.isNaN) || parameters.includes('.') || parameters.includes('-')) return
    if (parameters[0] === '?') return numbers.forEach((mode) => 'hl'.includes(final) && this.setMode(mode, final === 'h'))
    const [{ y, columns }, x, count, line] = [this, Math.min(this.x, this.columns - 1), numbers[0] || 1, this.lines[this.y]]
    const [within, isInRegion] = [Math.min(count, columns - x), y >= this.top && y <= this.bottom]
    const clear = (/** @type {number} */ from, /** @type {number} */ to) => line.splice(from, to - from, ...this.blank(to - from))
    switch (final) {
      case 'A': return this.move(x, y - count)
      case 'B': return this.move(x, y + count)
      case 'C': return this.move(x + count, y)
      case 'D': return this.move(x - count, y)
      case 'E': return this.move(0, y + count)
      case 'F': return this.move(0, y - count)
      case 'G': return this.move(count - 1, y)
      case 'd': return this.move(x, count - 1)
      case 'H': case 'f': return this.move((numbers[1] || 1) - 1, count - 1)
      case 'J':
        if (numbers[0] > 2) return
        this.lines = this.lines.map((row, at) => (at !== y && [at > y, at < y, true][numbers[0]] ? this.blank(columns) : row))
        return clear(numbers[0] ? 0 : x, numbers[0] === 1 ? x + 1 : columns)
      case 'K': return clear(numbers[0] ? 0 : x, numbers[0] === 1 ? x + 1 : columns)
      case 'X': return clear(x, x + within)
      case 'P': return line.push(...this.blank(line.splice(x, within).length))
      case '@': return line.splice(x, columns, ...this.blank(within), ...line.slice(x, columns - within))
      case 'L': return isInRegion && this.scroll(-count, y)
      case 'M': return isInRegion && this.scroll(count, y)
      case 'S': return this.scroll(count)
      case 'T': return this.scroll(-count)
      case 'b': return this.write(this.last.repeat(Math.min(count, columns)))
      case 'm': return this.restyle(numbers)
      case 's': return (this.saved = { x, y })
      case 'u': return this.move(this.saved.x, this.saved.y)
      case 'n': return count === 6 && this.answer(`\x1b[${y + 1};${x + 1}R`)
      case 'c': return this.answer('\x1b[?1;2c')
      case 'r':
        this.bottom = Math.min(numbers[1] || Infinity, this.lines.length) - 1
        this.top = Math.min(count - 1, this.bottom)
        return this.move(0, 0)
    }
  }

  /** @param {number} mode @param {boolean} isOn */
  setMode(mode, isOn) {
    if (isOn) this.modes.add(mode)
    else this.modes.delete(mode)
    if (![47, 1047, 1049].includes(mode) || isOn === Boolean(this.usual)) return
    const shown = this.lines
    this.lines = this.usual ?? shown.map(() => this.blank(this.columns))
    this.usual = isOn ? shown : null
    if (mode === 1049) this.command('', isOn ? 's' : 'u')
  }

  /** @param {number[]} codes */
  restyle(codes) {
    while (codes.length) {
      const [code] = codes.splice(0, 1)
      const [tens, ones] = [Math.floor(code / 10), code % 10]
      const field = tens === 3 || tens === 9 ? 'color' : 'background'
      let change = SWITCHES[code]
      if (code === 38 || code === 48) change = { [field]: codes.shift() === 5 ? color((codes.shift() ?? 0) % 256) : `rgb(${codes.splice(0, 3)})` }
      else if ([3, 4, 9, 10].includes(tens) && ones < 8) change = { [field]: color(ones + (tens > 8 ? 8 : 0)) }
      this.style = code === 0 ? {} : { ...this.style, ...change }
    }
  }
}
