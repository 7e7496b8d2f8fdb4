import assert from 'node:assert/strict'
import { Sandbox } from '@e2b/code-interpreter'

const sandbox = await Sandbox.create({ metadata: { from: 'node' }, envs: { A: 'b' } })
const { commands, files, pty } = sandbox
assert.equal((await commands.run('id -un; echo $A')).stdout, 'user\nb\n')
await assert.rejects(commands.run('exit 3'), { exitCode: 3 })

const cat = await commands.run('cat', { background: true, stdin: true })
await commands.sendStdin(cat.pid, 'typed')
await commands.closeStdin(cat.pid)
assert.equal((await cat.wait()).stdout, 'typed')

let shown = ''
const terminal = await pty.create({ rows: 31, cols: 97, onData: (data) => (shown += Buffer.from(data)) })
await pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(shown, /31 97/)

let notice
const noticed = new Promise((resolve) => (notice = resolve))
const watch = await files.watchDir('/home/user', notice)
await files.write([{ path: 'd/a', data: 'é' }, { path: 'd/b', data: new Blob(['b']) }])
assert.equal((await noticed).name, 'd')
await watch.stop()
await files.write('d/c', 'packed', { gzip: true })
assert.deepEqual((await files.list('d')).map((entry) => entry.name), ['a', 'b', 'c'])
assert.equal(await files.read('d/a'), 'é')
assert.equal(await (await fetch(await sandbox.downloadUrl('d/c'))).text(), 'packed')

const context = await sandbox.createCodeContext({ language: 'python' })
const cell = await sandbox.runCode('print(1); 6 * 7', { context })
assert.deepEqual([cell.logs.stdout, cell.text], [['1\n'], '42'])
assert.equal((await sandbox.runCode('1 / 0')).error.name, 'ZeroDivisionError')

const listed = await Sandbox.list({ query: { metadata: { from: 'node' } } }).nextItems()
assert.deepEqual(listed.map((each) => each.sandboxId), [sandbox.sandboxId])
await sandbox.pause()
assert.equal(await sandbox.isRunning(), false)
assert.equal(await (await Sandbox.connect(sandbox.sandboxId)).files.read('d/b'), 'b')
await sandbox.kill()
assert.equal(await sandbox.isRunning(), false)
console.log('done')
