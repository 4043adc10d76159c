"""Uses a dev fleet through E2B's SDK for Python, as the environment points it there."""

import asyncio
import datetime
import io
import os
import subprocess
import time
import unittest
import urllib.error
import urllib.request

import e2b
from e2b import AsyncSandbox, FileType, PtySize, Sandbox, SandboxQuery, SandboxState

# A busy machine boots an emulated VM slowly.
PATIENT = {"request_timeout": 180}
OWN = {"sdk": "python", "note": "a b&c=100%"}


def bulkhead(*args):
    return subprocess.run(["bulkhead", *args], check=True, stdout=subprocess.PIPE, text=True).stdout


def until(holds):
    give_up = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < give_up, "gave up waiting"
        time.sleep(0.1)


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.datetime.now(datetime.UTC)).total_seconds()


def setUpModule():
    global sbx
    sbx = Sandbox.create(metadata=OWN, envs={"GREETING": "hello"}, **PATIENT)
    sbx.set_timeout(1800)


def tearDownModule():
    assert sbx.kill()
    assert not sbx.is_running()


class Commands(unittest.TestCase):
    def test_foreground(self):
        self.assertEqual(sbx.commands.run("echo hi").stdout, "hi\n")
        seen = []
        result = sbx.commands.run(
            "echo $GREETING $NAME $(pwd) $(id -un); echo oops >&2",
            envs={"NAME": "ana"},
            cwd="/tmp",
            user="nobody",
            on_stderr=seen.append,
        )
        self.assertEqual((result.stdout, "".join(seen)), ("hello ana /tmp nobody\n", "oops\n"))
        self.assertIn("bulkhead", sbx.commands.run("cat /proc/cmdline /proc/1/cmdline").stdout)

    def test_failure(self):
        with self.assertRaises(e2b.CommandExitException) as failed:
            sbx.commands.run("echo before; exit 3")
        self.assertEqual((failed.exception.exit_code, failed.exception.stdout), (3, "before\n"))
        with self.assertRaisesRegex(e2b.CommandExitException, 'no user "ghost"'):
            sbx.commands.run("true", user="ghost")

    def test_background_with_stdin(self):
        command = sbx.commands.run("echo $$; exec cat", background=True, stdin=True, envs={"A": "b"}, cwd="/tmp")
        [listed] = [p for p in sbx.commands.list() if p.pid == command.pid]
        self.assertEqual((listed.args[-1], listed.envs, listed.cwd), ("echo $$; exec cat", {"A": "b"}, "/tmp"))
        sbx.commands.send_stdin(command.pid, "one ")
        sbx.commands.stream_input(command.pid, ["two ", b"x" * 300_000])
        sbx.commands.close_stdin(command.pid)
        self.assertEqual(command.wait().stdout, f"{command.pid}\none two " + "x" * 300_000)

    def test_kill(self):
        command = sbx.commands.run("sleep 1000", background=True)
        self.assertTrue(sbx.commands.kill(command.pid))
        with self.assertRaises(e2b.CommandExitException):
            command.wait()
        self.assertFalse(sbx.commands.kill(command.pid))
        with self.assertRaises(e2b.NotFoundException):
            sbx.commands.connect(command.pid)

    def test_a_command_runs_on_with_nobody_reading(self):
        script = "echo ready; read _; head -c 2000000 /dev/zero; touch /tmp/printed; read _; echo done"
        command = sbx.commands.run(script, background=True, stdin=True, timeout=0)
        next(iter(command))
        command.disconnect()
        sbx.commands.send_stdin(command.pid, "\n")
        until(lambda: sbx.files.exists("/tmp/printed"))
        again = sbx.commands.connect(command.pid)
        again.send_stdin("\n")
        self.assertEqual(again.wait().stdout.lstrip("\0"), "done\n")

    def test_a_timeout_ends_the_command(self):
        with self.assertRaises(e2b.TimeoutException):
            sbx.commands.run("sleep 1001", timeout=1)
        until(lambda: all(p.args[-1] != "sleep 1001" for p in sbx.commands.list()))

    def test_pty(self):
        terminal = sbx.pty.create(PtySize(rows=24, cols=80))
        terminal.disconnect()
        terminal = sbx.pty.connect(terminal.pid)
        sbx.pty.resize(terminal.pid, PtySize(rows=31, cols=97))
        sbx.pty.send_stdin(terminal.pid, b"stty size\n")
        sbx.pty.stream_input(terminal.pid, [b"exit\n"])
        screen = []
        terminal.wait(on_pty=screen.append)
        self.assertIn(b"31 97", b"".join(screen))
        self.assertTrue(sbx.pty.kill(sbx.pty.create(PtySize(rows=24, cols=80)).pid))

    def test_async(self):
        async def use():
            same = await AsyncSandbox.connect(sbx.sandbox_id)
            await same.files.write("async.txt", "awaited")
            return (await same.commands.run("cat async.txt")).stdout

        self.assertEqual(asyncio.run(use()), "awaited")


class Files(unittest.TestCase):
    def test_write_and_read(self):
        written = sbx.files.write("notes/ä b.txt", "héllo")
        self.assertEqual((written.name, written.path, written.type), ("ä b.txt", "/work/notes/ä b.txt", FileType.FILE))
        self.assertEqual(sbx.commands.run("cat notes/*; echo back > ~/back").stdout, "héllo")
        self.assertEqual(sbx.files.read("/root/back"), "back\n")
        sbx.files.write("empty", "")
        self.assertEqual(sbx.files.read("empty"), "")

    def test_large_and_streamed(self):
        content = os.urandom(5 << 20)
        sbx.files.write("/tmp/large", io.BytesIO(content))
        with sbx.files.read("/tmp/large", format="stream") as stream:
            self.assertTrue(b"".join(stream) == content)
        sbx.files.write("/tmp/packed", b"ab" * 1000, gzip=True)
        self.assertEqual(sbx.files.read("/tmp/packed", format="bytes", gzip=True), b"ab" * 1000)

    def test_a_tree(self):
        names = ['/tmp/tree/a "q".txt', "/tmp/tree/sub/b.txt"]
        written = sbx.files.write_files([{"path": name, "data": name} for name in names], user="nobody")
        self.assertEqual([w.path for w in written], names)
        self.assertEqual([e.path for e in sbx.files.list("/tmp/tree")], [names[0], "/tmp/tree/sub"])
        self.assertEqual([e.path for e in sbx.files.list("/tmp/tree", depth=2)], [names[0], "/tmp/tree/sub", names[1]])
        info = sbx.files.get_info(names[1])
        self.assertEqual((info.size, info.owner, info.mode, info.permissions), (19, "nobody", 0o644, "-rw-r--r--"))
        link = sbx.files.get_info("/bin/sh")
        self.assertEqual((link.type, link.symlink_target), (FileType.SYMLINK, "busybox"))

        self.assertEqual([sbx.files.make_dir("/tmp/tree/new/er") for _ in range(2)], [True, False])
        self.assertEqual(sbx.files.rename("/tmp/tree/sub", "/tmp/tree/new/moved").type, FileType.DIR)
        self.assertEqual(sbx.files.read("/tmp/tree/new/moved/b.txt"), names[1])
        sbx.files.remove("/tmp/tree")
        self.assertEqual((sbx.files.exists("/tmp"), sbx.files.exists("/tmp/tree")), (True, False))

    def test_mistakes(self):
        for call in sbx.files.read, sbx.files.get_info, sbx.files.list:
            with self.assertRaises(e2b.FileNotFoundException):
                call("/absent")
        with self.assertRaisesRegex(e2b.InvalidArgumentException, "not a regular file"):
            sbx.files.write("/tmp", b"x" * (3 << 20))


class Sandboxes(unittest.TestCase):
    def test_info_and_timeout(self):
        info = sbx.get_info()
        self.assertEqual((info.template_id, info.metadata, info.state), ("demo/default", OWN, SandboxState.RUNNING))
        self.assertEqual((info.cpu_count, info.memory_mb), (1, 256))
        sbx.set_timeout(3000)
        Sandbox.connect(sbx.sandbox_id, timeout=60)
        self.assertTrue(1800 < seconds_left(sbx) <= 3000)

    def test_pause_and_connect(self):
        command = sbx.commands.run("cat", background=True, stdin=True, timeout=0)
        self.assertEqual([sbx.pause(), sbx.pause()], [True, False])
        self.assertEqual((sbx.is_running(), sbx.get_info().state), (False, SandboxState.PAUSED))
        paused = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED])).next_items()
        self.assertEqual([s.sandbox_id for s in paused], [sbx.sandbox_id])
        with self.assertRaisesRegex(e2b.SandboxException, "is held"):
            sbx.commands.run("true")
        self.assertTrue(Sandbox.connect(sbx.sandbox_id, timeout=1800).is_running())
        command.send_stdin("thawed")
        command.close_stdin()
        self.assertEqual(command.wait().stdout, "thawed")

    def test_connect_never_lifts_an_operators_hold(self):
        sbx.pause()
        bulkhead("session", "pause", sbx.sandbox_id, "--reason", "leak", "--yes")
        try:
            with self.assertRaisesRegex(e2b.SandboxException, "hold of kind operator"):
                sbx.connect()
            with self.assertRaisesRegex(e2b.SandboxException, "hold of kind operator"):
                sbx.kill()
            with self.assertRaisesRegex(e2b.SandboxException, "is held"):
                sbx.files.read("/etc/passwd")
            self.assertIn("leak", bulkhead("hold", "list"))
            self.assertFalse(sbx.is_running())
        finally:
            bulkhead("session", "resume", sbx.sandbox_id, "--yes")
        self.assertTrue(sbx.connect(timeout=1800).is_running())

    def test_a_second_one_is_listed_and_times_out(self):
        second = Sandbox.create("default", timeout=1800, idempotency_key="python-1", **PATIENT)
        self.addCleanup(second.kill)
        self.assertEqual(Sandbox.create("default", timeout=1800, idempotency_key="python-1").sandbox_id, second.sandbox_id)

        def pages(**options):
            paginator = Sandbox.list(**options)
            while paginator.has_next:
                yield [s.sandbox_id for s in paginator.next_items()]

        self.assertEqual(list(pages(limit=1)), [[second.sandbox_id], [sbx.sandbox_id]])
        self.assertEqual(list(pages(order="asc", query=SandboxQuery(template="base"))), [[sbx.sandbox_id, second.sandbox_id]])
        self.assertEqual(list(pages(query=SandboxQuery(metadata=OWN))), [[sbx.sandbox_id]])
        self.assertEqual(list(pages(query=SandboxQuery(started_after=second.get_info().started_at))), [[second.sandbox_id]])

        second.set_timeout(1)
        until(lambda: not second.is_running())
        self.assertIn("reached its timeout of 1s", bulkhead("session", "show", second.sandbox_id))
        with self.assertRaises(e2b.SandboxNotRunningException):
            second.files.exists("/tmp")
        with self.assertRaises(e2b.SandboxNotFoundException):
            second.connect()
        self.assertFalse(second.kill())


class Refusals(unittest.TestCase):
    def test_each_says_why(self):
        for saying, call in [
            ("allow_internet_access", lambda: Sandbox.create(allow_internet_access=True)),
            ("network", lambda: Sandbox.create(network={"allow_out": ["203.0.113.1"]})),
            ("pausing at the timeout", lambda: Sandbox.create(lifecycle={"on_timeout": "pause"})),
            ("volumes", lambda: Sandbox.create(volume_mounts={"/data": "data"})),
            ("mcp", lambda: Sandbox.create(mcp={"time": {}})),
            ("iam", lambda: Sandbox.create(iam={"tokens": {"a": {"audience": "b", "token_type": "JWT-SVID"}}})),
            ("1 vCPUs and 256 MiB", lambda: Sandbox.create(cpu_count=4)),
            ("one of its pools: demo/default", lambda: Sandbox.create("acme/support")),
            ("ttl of 1h", lambda: Sandbox.create(timeout=7200)),
            ("ttl of 1h", lambda: sbx.set_timeout(7200)),
            ("drops the memory", lambda: sbx.pause(mode="filesystem")),
            ("strict pause", lambda: sbx.pause(strict=True)),
            ("reboot", lambda: sbx.connect(on_resume="reboot")),
            ("granted in the fleet file", lambda: sbx.update_network({"deny_out": ["203.0.113.1"]})),
            ("bulkhead usage", sbx.get_metrics),
            ("never copied", sbx.fork),
            ("never copied", sbx.create_snapshot),
            ("does not support", lambda: sbx.set_paused_retention(3600)),
            ("list it again", lambda: sbx.files.watch_dir("/tmp")),
            ("metadata on files", lambda: sbx.files.write("x", "y", metadata={"a": "b"})),
            ("a template is a pool", lambda: e2b.Template.exists("base")),
            ("does not support", lambda: e2b.Volume.create("data")),
            ("must be a harness's", lambda: Sandbox.create(api_key=os.environ["BULKHEAD_TOKEN"])),
            ("check E2B_API_KEY", lambda: Sandbox.create(api_key="bh_wrong")),
        ]:
            with self.subTest(saying), self.assertRaisesRegex(Exception, saying):
                call()

    def test_signed_urls(self):
        with self.assertRaises(urllib.error.HTTPError) as refused:
            urllib.request.urlopen(sbx.download_url("/etc/passwd"))
        self.assertIn(b"signed URLs", refused.exception.read())
        self.assertTrue(sbx.get_host(80).endswith(".invalid"))


if __name__ == "__main__":
    unittest.main(verbosity=2)
