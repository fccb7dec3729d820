// A build through E2B's JavaScript SDK. tests/e2e/test_templates_api.py runs this against a node, in a folder of its own.

import assert from 'node:assert/strict'
import { writeFile } from 'node:fs/promises'
import { test } from 'node:test'

import { Sandbox, Template } from 'e2b'

test('a Dockerfile from Windows builds, with an upload that is not compressed', async () => {
  await writeFile('note.txt', 'uploaded\n')
  const lines = ['\ufeffFROM e2bdev/base', 'RUN <<EOF', 'cd /srv', 'echo built > mark', 'EOF', '']
  const template = Template({ fileContextPath: process.cwd() })
    .fromDockerfile(lines.join('\r\n'))
    .copy('note.txt', '/srv/', { gzip: false, resolveSymlinks: true, forceUpload: true, user: 'root', mode: 0o604 })
  /** @type {string[]} */
  const log = []
  const build = await Template.build(template, 'from-js:v1', { onBuildLogs: (entry) => log.push(entry.message) })
  assert.ok(log.some((line) => line.includes('COPY note.txt')), log.join('\n'))
  assert.deepEqual((await Template.getTags('from-js')).map(({ tag, buildId }) => [tag, buildId]), [['v1', build.buildId]])

  const sandbox = await Sandbox.create('from-js:v1')
  const result = await sandbox.commands.run('cd /srv; cat mark note.txt; stat -c "%a %U" note.txt', { timeoutMs: 0 })
  assert.equal(result.stdout, 'built\nuploaded\n604 root\n')
  await sandbox.kill()
})
