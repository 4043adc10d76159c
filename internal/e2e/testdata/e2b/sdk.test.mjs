// Uses a dev fleet through E2B's SDK for JavaScript, as the environment points it there.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import process from "node:process";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { after, test } from "node:test";

import { CommandExitError, FileNotFoundError, Sandbox, SandboxNotFoundError, TimeoutError } from "e2b";

// A busy machine boots an emulated VM slowly.
const patient = { requestTimeoutMs: 180_000 };
const own = { sdk: "js", note: "a b&c=100%" };
const halfHour = 1_800_000;

const bulkhead = (...args) => execFileSync("bulkhead", args, { encoding: "utf8" });

const sbx = await Sandbox.create({ metadata: own, envs: { GREETING: "hello" }, ...patient });
after(() => sbx.kill());
await sbx.setTimeout(halfHour);

test("a command in the foreground", async () => {
  assert.equal((await sbx.commands.run("echo hi")).stdout, "hi\n");
  const options = { envs: { NAME: "ana" }, cwd: "/tmp", user: "nobody" };
  const result = await sbx.commands.run("echo $GREETING $NAME $(pwd) $(id -un); echo oops >&2", options);
  assert.deepEqual([result.stdout, result.stderr], ["hello ana /tmp nobody\n", "oops\n"]);
  await assert.rejects(sbx.commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
  await assert.rejects(sbx.commands.run("sleep 1000", { timeoutMs: 500 }), TimeoutError);
});

test("a command in the background, with stdin", async () => {
  const first = await sbx.commands.run("sort", { background: true, stdin: true });
  const { pid } = first;
  await first.disconnect();
  assert.equal((await sbx.commands.list()).find((p) => p.pid === pid).args.at(-1), "sort");
  const command = await sbx.commands.connect(pid);
  await Promise.all(["a\n", "b\n", "c\n"].map((line) => sbx.commands.sendStdin(pid, line)));
  const input = sbx.commands.streamInput(pid);
  await input.send("d\n");
  await input.close();
  await sbx.commands.closeStdin(pid);
  assert.equal((await command.wait()).stdout, "a\nb\nc\nd\n");
});

test("killing a command", async () => {
  const command = await sbx.commands.run("sleep 1000", { background: true });
  assert.equal(await sbx.commands.kill(command.pid), true);
  await assert.rejects(command.wait(), CommandExitError);
  assert.equal(await sbx.commands.kill(command.pid), false);
});

test("a terminal", async () => {
  const first = await sbx.pty.create({ rows: 24, cols: 80, onData() {} });
  await first.disconnect();
  const screen = [];
  const terminal = await sbx.pty.connect(first.pid, { onData: (data) => void screen.push(data) });
  await sbx.pty.resize(terminal.pid, { rows: 31, cols: 97 });
  await sbx.pty.sendInput(terminal.pid, Buffer.from("stty size\n"));
  const keys = sbx.pty.streamInput(terminal.pid);
  await keys.send(Buffer.from("exit\n"));
  await keys.close();
  await terminal.wait();
  assert.match(Buffer.concat(screen).toString(), /31 97/);

  const other = await sbx.pty.create({ rows: 24, cols: 80, onData() {} });
  assert.equal(await sbx.pty.kill(other.pid), true);
});

test("writing and reading files", async () => {
  assert.equal((await sbx.files.write("notes/ä b.txt", "héllo")).path, "/work/notes/ä b.txt");
  assert.equal((await sbx.commands.run("cat notes/*; echo back > back")).stdout, "héllo");
  assert.equal(await sbx.files.read("back"), "back\n");
  await sbx.files.write("empty", "");
  assert.equal(await sbx.files.read("empty"), "");

  const content = randomBytes(1 << 20);
  await sbx.files.write("/tmp/large", Readable.toWeb(Readable.from([content])), { gzip: true });
  assert.ok(content.equals(await buffer(await sbx.files.read("/tmp/large", { format: "stream" }))));
  assert.ok(content.equals(await sbx.files.read("/tmp/large", { format: "bytes", gzip: true })));
  await assert.rejects(sbx.files.read("/absent"), FileNotFoundError);
});

test("a tree of files", async () => {
  const names = ['/tmp/tree/a "q".txt', "/tmp/tree/sub/b.txt"];
  const paths = (entries) => entries.map((entry) => entry.path);
  assert.deepEqual(paths(await sbx.files.writeFiles(names.map((path) => ({ path, data: path })))), names);
  assert.deepEqual(paths(await sbx.files.list("/tmp/tree", { depth: 2 })), [names[0], "/tmp/tree/sub", names[1]]);
  const info = await sbx.files.getInfo(names[1]);
  assert.deepEqual([info.type, info.size, info.owner], ["file", 19, "root"]);
  assert.deepEqual([await sbx.files.makeDir("/tmp/tree/new"), await sbx.files.makeDir("/tmp/tree/new")], [true, false]);
  assert.equal((await sbx.files.rename("/tmp/tree/sub", "/tmp/tree/new/moved")).type, "dir");
  assert.equal(await sbx.files.read("/tmp/tree/new/moved/b.txt"), names[1]);
  await sbx.files.remove("/tmp/tree");
  assert.deepEqual([await sbx.files.exists("/tmp"), await sbx.files.exists("/tmp/tree")], [true, false]);
});

test("connect lifts the SDK's own pause", async () => {
  assert.deepEqual([await sbx.pause(), await sbx.pause()], [true, false]);
  assert.deepEqual([await sbx.isRunning(), (await sbx.getInfo()).state], [false, "paused"]);
  const again = await Sandbox.connect(sbx.sandboxId, { timeoutMs: halfHour });
  assert.equal((await again.commands.run("echo $GREETING")).stdout, "hello\n");
});

test("connect never lifts an operator's hold", async () => {
  bulkhead("pool", "pause", "demo/default", "--reason", "leak", "--yes");
  try {
    await assert.rejects(sbx.connect(), /pool has a hold of kind operator/);
    await assert.rejects(sbx.commands.run("true"), /is held/);
    await assert.rejects(Sandbox.create(), /is held/);
    assert.equal(await sbx.isRunning(), false);
  } finally {
    bulkhead("pool", "resume", "demo/default", "--yes");
  }
  assert.equal(await sbx.isRunning(), true);
});

test("a second sandbox is listed, and killed", async () => {
  const second = await Sandbox.create("demo/default", { timeoutMs: halfHour, ...patient });
  const pages = async (options) => {
    const all = [];
    for (const paginator = Sandbox.list(options); paginator.hasNext; ) {
      all.push((await paginator.nextItems()).map((s) => s.sandboxId));
    }
    return all;
  };
  assert.deepEqual(await pages({ limit: 1 }), [[second.sandboxId], [sbx.sandboxId]]);
  assert.deepEqual(await pages({ query: { metadata: own, state: ["running", "paused"] } }), [[sbx.sandboxId]]);

  const command = await second.commands.run("sleep 1000", { background: true });
  assert.deepEqual([await second.kill(), await second.kill()], [true, false]);
  await assert.rejects(command.wait(), /was not found/);
  await assert.rejects(second.getInfo(), SandboxNotFoundError);
  assert.equal(await second.isRunning(), false);
});

test("each refusal says why", async () => {
  for (const [saying, call] of [
    [/allow_internet_access/, () => Sandbox.create({ allowInternetAccess: true })],
    [/pausing at the timeout/, () => Sandbox.create({ lifecycle: { onTimeout: "pause" } })],
    [/ttl of 1h/, () => sbx.setTimeout(4 * halfHour)],
    [/reboot/, () => sbx.connect({ onResume: "reboot" })],
    [/granted in the fleet file/, () => sbx.updateNetwork({ denyOut: ["203.0.113.1"] })],
    [/bulkhead usage/, () => sbx.getMetrics()],
    [/never copied/, () => sbx.createSnapshot()],
    [/list it again/, () => sbx.files.watchDir("/tmp", () => {})],
    [/metadata on files/, () => sbx.files.write("x", "y", { metadata: { a: "b" } })],
    [/must be a harness's/, () => Sandbox.create({ apiKey: process.env.BULKHEAD_TOKEN })],
  ]) {
    await assert.rejects(call, saying);
  }
});
