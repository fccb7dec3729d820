// The main flows through E2B's JavaScript SDK. tests/e2e/test_js.py runs this against a node, once for each version.

import assert from 'node:assert/strict'
import { after, test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'

import { AuthenticationError, CommandExitError, FileNotFoundError, Sandbox, SandboxNotFoundError, TimeoutError } from 'e2b'

const run = crypto.randomUUID()
const sandbox = await Sandbox.create({ metadata: { run, 'a b': 'c&d=é' }, envs: { GREETING: 'hej' }, timeoutMs: 900_000 })
after(() => sandbox.kill())

/** @param {() => boolean} condition */
async function waitFor(condition) {
  for (const deadline = Date.now() + 60_000; !condition(); await sleep(20)) {
    assert.ok(Date.now() < deadline, `still false: ${condition}`)
  }
}

test('a command reports its output, its variables and its exit code', async () => {
  const result = await sandbox.commands.run('echo $GREETING $NAME; echo oops >&2', { envs: { NAME: 'du' } })
  assert.deepEqual([result.stdout, result.stderr, result.exitCode], ['hej du\n', 'oops\n', 0])
  await assert.rejects(sandbox.commands.run('exit 3'), (error) => error instanceof CommandExitError && error.exitCode === 3)
})

test('a background command is listed and reads its stdin', async () => {
  const command = await sandbox.commands.run('read line; echo "got $line"', { background: true, stdin: true })
  assert.ok((await sandbox.commands.list()).some((process) => process.pid === command.pid))
  await sandbox.commands.sendStdin(command.pid, 'this\n')
  assert.equal((await command.wait()).stdout, 'got this\n')
})

test('a terminal has the size that was asked for', async () => {
  let screen = ''
  const onData = (/** @type {Uint8Array} */ data) => void (screen += Buffer.from(data).toString())
  const terminal = await sandbox.pty.create({ cols: 91, rows: 17, onData })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(screen, /17 91/)
})

test('files keep their names and every byte', async () => {
  const bytes = Uint8Array.from({ length: 300_000 }, (_, index) => index % 251)
  await sandbox.files.write([
    { path: 'dir/bytes', data: bytes.buffer },
    { path: 'dir/é "text".txt', data: 'hej' },
  ])
  assert.deepEqual(await sandbox.files.read('dir/bytes', { format: 'bytes' }), bytes)
  assert.equal(await sandbox.files.read('dir/é "text".txt'), 'hej')
  await sandbox.files.rename('dir/bytes', 'dir/moved')
  assert.deepEqual((await sandbox.files.list('dir')).map((entry) => entry.name), ['moved', 'é "text".txt'])
  await sandbox.files.remove('dir')
  await assert.rejects(sandbox.files.read('dir/moved'), FileNotFoundError)
})

test('a signed URL needs no other credential', async () => {
  await sandbox.files.write('signed.txt', 'for anyone')
  const response = await fetch(await sandbox.downloadUrl('signed.txt'))
  assert.equal(await response.text(), 'for anyone')
})

test('a watch sees a new file', async () => {
  /** @type {string[]} */
  const names = []
  await sandbox.files.makeDir('watched')
  const watch = await sandbox.files.watchDir('watched', (event) => void names.push(event.name))
  await sandbox.files.write('watched/new', 'x')
  await waitFor(() => names.includes('new'))
  await watch.stop()
})

test('a sandbox is found by its metadata, connected to, and given more time', async () => {
  const found = await Sandbox.list({ query: { metadata: { run, 'a b': 'c&d=é' } } }).nextItems()
  assert.deepEqual(found.map((info) => info.sandboxId), [sandbox.sandboxId])
  const again = await Sandbox.connect(sandbox.sandboxId)
  assert.equal((await again.commands.run('echo $E2B_SANDBOX_ID')).stdout.trim(), sandbox.sandboxId)
  await again.setTimeout(1_800_000)
  assert.ok((await again.getInfo()).endAt > found[0].endAt)
})

test('killing a sandbox ends its commands with a typed error', async () => {
  const doomed = await Sandbox.create()
  const command = await doomed.commands.run('sleep 1000', { background: true, timeoutMs: 0 })
  const ended = assert.rejects(command.wait(), TimeoutError)
  await doomed.kill()
  await ended
  assert.equal(await doomed.isRunning(), false)
  await assert.rejects(doomed.getInfo(), SandboxNotFoundError)
})

test('a wrong key is an authentication error', async () => {
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${'0'.repeat(40)}` }), AuthenticationError)
})
