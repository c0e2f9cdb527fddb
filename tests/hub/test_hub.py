"""Downloads from a mock hub into a temporary cache."""

import contextlib
import fcntl
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import unittest
import unittest.mock
from pathlib import Path

from tests.hub.mock import MODEL, Hub, etag
from tests.support import program
from tests.text import small

CONFIG, TOKENIZER, WEIGHTS, ALL = 1, 2, 4, 7
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DATA = random.Random(0).randbytes(1 << 20)
FILES = {
    "config.json": b"{}",
    "generation_config.json": b"",
    "tokenizer.json": json.dumps(small.byte_tokenizer()).encode(),
    SINGLE: DATA,
}
UNREAD = {"README.md": b"#", "pytorch_model.bin": b"p", "consolidated.safetensors": b"c"}
SECRET = "not-a-real-token"
# Optional files of the config and the tokenizer that FILES lacks.
OPTIONAL = [
    "quant_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
]
VARIABLES = [
    *["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"],
    *["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"],
    *["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"],
    *["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR"],
]


def sharded(*names):
    weight_map = {f"tensor{i}": name for i, name in enumerate(names * 2)}
    index = json.dumps({"weight_map": weight_map}).encode()
    return {"config.json": b"{}", INDEX: index, **{name: name.encode() for name in names}}


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if not path.is_dir()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class HubTest(unittest.TestCase):
    def setUp(self):
        self.hub = Hub()
        self.addCleanup(self.hub.close)
        self.commit = self.hub.publish(FILES | UNREAD)
        self.home = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.home)
        # A model's name is first tried as a relative path, so run where none can exist.
        self.directory = Path(tempfile.mkdtemp()) / "empty"
        self.directory.mkdir()
        self.addCleanup(shutil.rmtree, self.directory.parent)
        self.cache = self.home / "hub" / "models--owner--model"
        self.blob = self.cache / "blobs" / etag(SINGLE, DATA)
        self.partial = self.blob.with_suffix(".incomplete")
        self.environment = {
            **dict.fromkeys(VARIABLES, ""),
            "HF_HOME": str(self.home),
            "HF_ENDPOINT": self.hub.url + "/",
            "no_proxy": "127.0.0.1",
        }

    def start(self, model=MODEL, parts=ALL, refresh=False, commit="", setup=None, **variables):
        command = [program.BUILD / "tests" / "hub_locate", model, parts, int(refresh), commit]
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=self.directory,
            preexec_fn=setup,
            env=os.environ | self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        """Returns the folder and keeps the reports of progress and the notices."""
        output, errors = process.communicate(timeout=120)
        self.assertEqual((process.returncode, errors), (0, ""))
        *self.reports, folder = output.splitlines()
        self.notices = [line[:-4] for line in self.reports if line.endswith(" 0 0")]
        return Path(folder)

    def locate(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def assert_refused(self, message, *arguments, **options):
        process = self.start(*arguments, **options)
        errors = process.communicate(timeout=120)[1]
        self.assertEqual((process.returncode, errors.count("\n")), (1, 1), errors)
        self.assertRegex(errors, message)
        self.assertNotIn(SECRET, errors)

    def partial_sizes(self):
        sizes = []
        for path in self.cache.rglob("*.incomplete"):
            with contextlib.suppress(FileNotFoundError):  # a running download may remove it
                sizes.append(path.stat().st_size)
        return sizes

    def leave_partial(self, data):
        self.partial.parent.mkdir(parents=True)
        self.partial.write_bytes(data)


class Cache(HubTest):
    def test_an_mtp_layer_beside_a_single_weights_file(self):
        files = FILES | {"model_mtp.safetensors": b"m"}
        self.hub.publish(files)
        self.assertEqual(contents(self.locate()), files)

    def test_standard_layout_with_only_the_files_that_are_read(self):
        folder = self.locate()
        self.assertEqual(folder, self.cache / "snapshots" / self.commit)
        self.assertEqual(contents(folder), FILES)
        for name, data in FILES.items():
            self.assertEqual(os.readlink(folder / name), f"../../blobs/{etag(name, data)}")
        self.assertEqual(contents(self.cache / "refs"), {"main": self.commit.encode()})
        absent = contents(self.cache / ".no_exist" / self.commit)
        self.assertEqual(absent, dict.fromkeys([*OPTIONAL, "model_mtp.safetensors"], b""))
        self.assertEqual(self.notices, [])

    def test_parts_come_one_by_one_from_the_cached_version(self):
        self.assertEqual(list(contents(self.locate(parts=TOKENIZER))), ["tokenizer.json"])
        self.hub.publish(FILES | {SINGLE: b"newer"})
        self.assertEqual(contents(self.locate(parts=CONFIG | WEIGHTS)), FILES)

    def test_shards(self):
        files = sharded("a.safetensors", "b.safetensors")
        self.hub.publish(files | UNREAD)
        self.assertEqual(contents(self.locate()), files)

    def test_a_cached_model_needs_no_request_and_no_write(self):
        folder = self.locate()
        subprocess.run(["chmod", "-R", "a-w", self.home], check=True)
        self.addCleanup(subprocess.run, ["chmod", "-R", "u+w", self.home], check=True)
        before = {path: path.lstat().st_mtime_ns for path in self.home.rglob("*")}
        self.hub.requests.clear()
        self.assertEqual(self.locate(), folder)
        self.assertEqual(self.locate(f"{MODEL}@{self.commit}"), folder)
        self.assertEqual(self.locate(refresh=True, HF_HUB_OFFLINE="True"), folder)
        self.assertEqual(self.hub.requests, [])
        self.assertEqual({path: path.lstat().st_mtime_ns for path in self.home.rglob("*")}, before)
        self.assertEqual(self.locate(refresh=True), folder)

    def test_an_optional_file_that_another_client_left_out(self):
        optional = self.locate(parts=CONFIG) / "generation_config.json"
        optional.unlink()
        self.locate(parts=CONFIG)
        self.assertTrue(optional.exists())

    def test_a_deleted_blob_comes_back(self):
        self.locate()
        self.blob.unlink()
        self.assertEqual(contents(self.locate()), FILES)

    def test_refresh_and_pinned_commits(self):
        old = self.locate()
        newer = self.hub.publish(FILES | {"config.json": b"{ }"})
        self.assertEqual(self.locate(), old)
        self.assertEqual(self.locate(refresh=True, commit=self.commit), old)
        self.assertEqual(self.locate(refresh=True).name, newer)
        self.assertEqual(self.locate().name, newer)
        self.assertEqual(self.locate(commit=self.commit), old)
        self.assertEqual(self.hub.downloads(SINGLE), [None])

    def test_a_broken_update_leaves_the_old_version(self):
        old = self.locate()
        self.hub.publish(FILES | {SINGLE: b"newer"})
        self.hub.faults[SINGLE] = ["damaged"]
        self.assert_refused("damaged", refresh=True)
        self.assertEqual(self.locate(), old)

    def test_revisions_and_renamed_models(self):
        commit = self.hub.publish(FILES, "refs/pr/1")
        self.assertEqual(self.locate(f"{MODEL}@refs/pr/1").name, commit)
        self.assertEqual((self.cache / "refs/refs/pr/1").read_text(), commit)
        self.assertEqual(contents(self.locate("old-name")), FILES)

    def test_variables_that_place_the_cache(self):
        for below, variables in [
            ("a", {"HF_HUB_CACHE": "~/a"}),
            ("c", {"HUGGINGFACE_HUB_CACHE": "~/c"}),
            ("d", {"HUGGINGFACE_HUB_CACHE": "~/c", "HF_HUB_CACHE": "~/d"}),
            ("b/huggingface/hub", {"HF_HOME": "", "XDG_CACHE_HOME": str(self.home / "b")}),
            (".cache/huggingface/hub", {"HF_HOME": ""}),
        ]:
            folder = self.locate(parts=CONFIG, HOME=str(self.home), **variables)
            self.assertEqual(folder.parents[2], self.home / below)

    def test_a_folder_is_taken_as_it_is(self):
        self.assertEqual(self.locate(self.home), self.home)
        self.assertEqual(self.hub.requests, [])


class Transfer(HubTest):
    def test_progress_rises_to_the_total(self):
        self.locate(parts=WEIGHTS)
        done = [int(report.split()[1]) for report in self.reports]
        self.assertEqual(done, sorted(set(done)))
        self.assertGreater(len(done), 1)
        self.assertEqual(self.reports[-1], f"{SINGLE} {len(DATA)} {len(DATA)}")

    def test_retries_go_on_where_the_connection_broke(self):
        self.hub.faults[SINGLE] = ["cut", 503, "cut"]
        self.assertEqual(contents(self.locate()), FILES)
        half = "bytes=524288-"
        self.assertEqual(self.hub.downloads(SINGLE), [None, half, half, "bytes=786432-"])

    def test_partial_files_are_resumed(self):
        for left, faults, ranges in [
            (DATA[:1000], [], ["bytes=1000-"]),
            (DATA[:1000], ["no range"], ["bytes=1000-"]),
            (b"junk", [], ["bytes=4-", None]),
            (DATA + b"junk", [], []),
        ]:
            with self.subTest(bytes=len(left), faults=faults):
                shutil.rmtree(self.cache, ignore_errors=True)
                self.leave_partial(left)
                self.hub.requests.clear()
                self.hub.faults[SINGLE] = faults
                self.assertEqual(contents(self.locate()), FILES)
                self.assertEqual(self.hub.downloads(SINGLE), ranges)

    def test_wrong_bytes_never_appear(self):
        for name, fault, message in [
            ("config.json", "damaged", "config.json arrived damaged"),
            (SINGLE, "damaged", f"{SINGLE} arrived damaged"),
            (SINGLE, "long", "more of model.safetensors than"),
        ]:
            self.hub.faults[name] = [fault]
            self.assert_refused(message)
            self.assertFalse((self.cache / "blobs" / etag(name, FILES[name])).exists())
            self.assertFalse(os.path.lexists(self.cache / "snapshots" / self.commit / name))
        self.assertEqual(contents(self.locate()), FILES)

    def test_retries_end(self):
        self.hub.status = (503, {})
        self.assert_refused("HTTP 503")
        self.assertEqual(len(self.hub.requests), 5)

    def test_a_full_disk(self):
        def limit_files():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100000, 100000))

        for _ in range(2):
            self.assert_refused("cannot write .*File too large", setup=limit_files)
            self.assertFalse(self.blob.exists())
            self.assertEqual(self.partial_sizes(), [100000])
        self.assertEqual(contents(self.locate()), FILES)
        self.assertEqual(self.hub.downloads(SINGLE)[-1], "bytes=100000-")

    def test_the_token_goes_to_the_hub_alone(self):
        self.hub.token = SECRET
        (self.home / "token").write_text(SECRET + "\n")
        self.assert_refused("gated .HTTP 403.*HF_TOKEN", HF_TOKEN=SECRET + "-2")
        self.hub.requests.clear()
        self.assertEqual(contents(self.locate()), FILES)
        sent = {(request.server, request.token) for request in self.hub.requests}
        self.assertEqual(sent, {("hub", f"Bearer {SECRET}"), ("cdn", None)})

    def test_many_processes_download_once(self):
        folders = {self.finish(process) for process in [self.start() for _ in range(8)]}
        self.assertEqual([contents(folder) for folder in folders], [FILES])
        self.assertEqual(self.hub.downloads(SINGLE), [None])

    def test_waits_asleep_for_another_client(self):
        path = self.home / "hub/.locks" / self.cache.name / f"{self.blob.name}.lock"
        path.parent.mkdir(parents=True)
        with path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = self.start()
            waiter, deadline = f"-> FLOCK  ADVISORY  WRITE {process.pid} ", time.monotonic() + 120
            while waiter not in Path("/proc/locks").read_text():
                self.assertIsNone(process.poll())
                self.assertLess(time.monotonic(), deadline, "it never slept on the lock")
                time.sleep(0.01)
            self.blob.write_bytes(DATA)
            path.unlink()
        self.assertEqual(contents(self.finish(process)), FILES)
        self.assertEqual(self.hub.downloads(SINGLE), [])

    def test_a_killed_process_blocks_nobody(self):
        downloading, killed = threading.Event(), threading.Event()
        self.hub.faults[SINGLE] = [lambda: (downloading.set(), killed.wait())]
        self.addCleanup(killed.set)
        with self.start() as process:
            self.assertTrue(downloading.wait(120))
            process.kill()
        self.assertEqual(contents(self.locate()), FILES)


class Refusals(HubTest):
    def test_what_is_neither_folder_nor_hub_name(self):
        names = ["./model", "/no/model", "a/b/c", "../a", "a--b", "a b", "a@", "a@../b", "a" * 300]
        for name in names:
            self.assert_refused("no such folder, and not a hub name", name)
        for data, what in [(b"GGUF\3\0\0\0", "GGUF file"), (b"{}", "file;"), (b"", "file;")]:
            (self.home / "model").write_bytes(data)
            self.assert_refused(f"model: this is a {what}", self.home / "model")
        self.assertEqual(self.hub.requests, [])

    def test_models_that_the_hub_does_not_give(self):
        self.assert_refused("^models/lama: there is no such folder.*401.*HF_TOKEN", "models/lama")
        self.assert_refused('no revision "v2"', f"{MODEL}@v2")
        self.hub.token = SECRET
        self.assert_refused("gated .HTTP 401.*set HF_TOKEN")
        self.hub.status = (404, {})
        self.assert_refused("HTTP 404.*HF_TOKEN", HF_TOKEN=SECRET)
        self.assertEqual(list(self.home.iterdir()), [])

    def test_missing_files(self):
        shard_missing = sharded("a.safetensors", "b.safetensors")
        del shard_missing["b.safetensors"]
        for files, message in [
            (UNREAD, "has no config.json"),
            (UNREAD | {"config.json": b"{}"}, "only as safetensors"),
            (shard_missing, "has no b.safetensors"),
            (shard_missing | {INDEX: b"[1"}, f"{INDEX}.* line 1"),
            (shard_missing | {INDEX: b"{}"}, "no valid weight_map"),
            (shard_missing | {INDEX: b'{"weight_map": {}}'}, "no valid weight_map"),
            (shard_missing | {INDEX: b'{"weight_map": {"a": 1}}'}, "not a plain file name"),
        ]:
            self.hub.publish(files)
            self.assert_refused(message)

    def test_an_adapter_is_named_with_its_base_model(self):
        settings = b'{"peft_type": "LORA", "base_model_name_or_path": "owner/base"}'
        adapter = {"adapter_config.json": settings, "adapter_model.safetensors": b"a"}
        message = "LoRA.*adapter.*merge it into its base model owner/base first"
        for files, parts in [({}, CONFIG), ({}, TOKENIZER), ({"config.json": b"{}"}, ALL)]:
            commit = self.hub.publish(adapter | files)
            self.assert_refused(message, parts=parts)
            self.assert_refused(message, parts=ALL, commit=commit, HF_HUB_OFFLINE="1")
        self.hub.publish(adapter | {"adapter_config.json": b"["})
        self.assert_refused("merge it into its base model first")
        self.hub.publish(adapter | FILES)  # the merged model lies beside its adapter
        self.assertEqual(contents(self.locate()), FILES)

    def test_a_repository_of_gguf_files_is_named(self):
        gguf = {"Q4_K_M/model-00001-of-00002.gguf": b"GGUF"}
        for files, parts in [({}, CONFIG), ({}, TOKENIZER), ({"config.json": b"{}"}, ALL)]:
            self.hub.publish(gguf | files)
            self.assert_refused("only as GGUF files", parts=parts)
        self.hub.publish(gguf | {SINGLE: b"weights"})
        self.assert_refused("has no config.json")

    def test_without_a_network(self):
        self.assert_refused("no such folder.*HF_HUB_OFFLINE", HF_HUB_OFFLINE="1")
        self.assert_refused("HF_ENDPOINT must be", HF_ENDPOINT=f"file://{self.home}")
        folder = self.locate(parts=CONFIG)
        self.assert_refused("no model.safetensors.*HF_HUB_OFFLINE", HF_HUB_OFFLINE="1")
        self.hub.close()
        self.assert_refused("cannot get config.json from the hub at .*check the network")
        self.assert_refused("no such folder.*check the network", "models/lama")
        self.assertEqual(self.locate(parts=CONFIG, refresh=True), folder)

    def test_names_from_outside_stay_in_the_cache(self):
        for headers, message in [
            ({"X-Repo-Commit": "../../../escaped"}, "no valid commit"),
            ({"X-Linked-Etag": "../../../escaped"}, "no valid checksum"),
            ({"X-Linked-Size": "-1"}, "no valid size"),
            ({"Location": f"file://{self.home}/escaped"}, "Unsupported protocol"),
            ({"Location": "config.json"}, "redirects"),
        ]:
            self.hub.headers = headers
            self.assert_refused(message)
        self.hub.headers = {}
        for name in ["../../../../escaped", str(self.home / "escaped"), "..", ""]:
            self.hub.publish(sharded(name))
            self.assert_refused("not a plain file name")
        self.assertEqual(list(self.home.rglob("escaped*")), [])


class Program(HubTest):
    def test_three_ranks_fetch_once_and_then_work_without_the_hub(self):
        how = {"environment": self.environment, "cwd": self.directory}
        done = program.run("fetch", MODEL, ranks=3, **how)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(contents(done.stdout.strip()), FILES)
        self.assertEqual(self.hub.downloads(SINGLE), [None])
        self.hub.requests.clear()
        answers = program.answer("tokenize", MODEL, [{"prompt": "#"}], **how)
        self.assertEqual(answers[0]["token_ids"], [ord(" "), ord("#")])
        self.assertEqual(self.hub.requests, [])

    def test_real_model_tests_skip_only_when_the_hub_cannot_supply_the_model(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.directory)
        with unittest.mock.patch.dict(os.environ, self.environment):
            with self.assertRaisesRegex(unittest.SkipTest, "HTTP 401"):
                program.real_model("owner/other")
            self.hub.faults[SINGLE] = ["damaged"]
            with self.assertRaisesRegex(AssertionError, "arrived damaged"):
                self.real_model_without_skipping()
            self.assertEqual(self.real_model_without_skipping(), MODEL)
            self.hub.close()
            self.assertEqual(self.real_model_without_skipping(), MODEL)
            with self.assertRaisesRegex(unittest.SkipTest, "cannot be reached"):
                program.real_model("owner/other")

    def real_model_without_skipping(self):
        try:
            return program.real_model(MODEL)
        except unittest.SkipTest as skip:
            self.fail(f"skipped: {skip}")
