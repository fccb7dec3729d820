// Runs a command in a new sandbox. Needs `npm install e2b` and the variables that `hotbed env` prints.

import { Sandbox } from 'e2b'

const sandbox = await Sandbox.create()
try {
  const result = await sandbox.commands.run("uname -a && python3 -c 'print(6*7)'")
  console.log(result.stdout)
} finally {
  await sandbox.kill()
}
