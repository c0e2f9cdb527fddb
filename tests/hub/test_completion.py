"""The tokenizer's optional files, and caches that another client left without them."""

import json
import shutil
import socket

from tests.hub import test_hub
from tests.hub.test_hub import CONFIG, FILES, OPTIONAL, SINGLE, TOKENIZER, contents, sharded

EXTRAS = {name: name.encode() for name in [*OPTIONAL, "additional_chat_templates/rag.jinja"]}
# What a client that knows only the commonest files leaves out.
LEFT_OUT = ["added_tokens.json", "chat_template.json", "additional_chat_templates"]


class Completion(test_hub.HubTest):
    def leave_partial_cache(self, files=FILES):
        """Returns the snapshot's folder."""
        self.commit = self.hub.publish(files | EXTRAS)
        folder = self.locate()
        for name in LEFT_OUT:
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).unlink(missing_ok=True)
        self.hub.requests.clear()
        return folder

    def assert_needs_no_request(self):
        self.hub.requests.clear()
        self.locate()
        self.assertEqual((self.hub.requests, self.notices), ([], []))

    def test_every_file_of_the_tokenizer_is_downloaded(self):
        unread = ["notes.txt", "deeper/a.jinja", "../../../../escaped.jinja"]
        self.hub.publish(FILES | EXTRAS | {f"additional_chat_templates/{n}": b"" for n in unread})
        expected = {name: data for name, data in EXTRAS.items() if "quant" not in name}
        expected["tokenizer.json"] = FILES["tokenizer.json"]
        self.assertEqual(contents(self.locate(parts=TOKENIZER)), expected)
        self.assertEqual(list(self.home.rglob("escaped*")), [])

    def test_a_tiktoken_vocabulary_comes_only_in_place_of_tokenizer_json(self):
        files = FILES | {"tiktoken.model": b"YQ== 0"}
        self.hub.publish(files)
        self.assertNotIn("tiktoken.model", contents(self.locate()))
        shutil.rmtree(self.cache)
        del files["tokenizer.json"]
        self.hub.publish(files)
        self.assertEqual(contents(self.locate()), files)
        self.assert_needs_no_request()

    def test_a_mirror_that_lists_no_files_still_gives_the_tool_use_template(self):
        self.hub.lists_files = False
        self.hub.publish(FILES | EXTRAS)
        self.assertEqual(set(contents(self.locate())), {*FILES, *OPTIONAL})
        self.assert_needs_no_request()

    def test_a_partial_cache_is_completed_from_its_own_commit(self):
        folder = self.leave_partial_cache()
        (folder / "tokenizer_config.json").unlink()
        (folder / "generation_config.json").unlink()
        self.hub.publish(FILES | {"added_tokens.json": b"newer"})
        self.assertEqual(contents(self.locate()), FILES | EXTRAS)
        self.assert_needs_no_request()

    def test_the_hub_is_asked_once_about_files_that_the_model_lacks(self):
        self.locate()
        shutil.rmtree(self.cache / ".no_exist")
        self.locate()
        self.assertEqual(set(contents(self.cache / ".no_exist" / self.commit)), set(OPTIONAL))
        self.assert_needs_no_request()

    def test_the_file_list_of_huggingface_hub_shows_what_the_model_lacks(self):
        folder = self.locate()
        shutil.rmtree(self.cache / ".no_exist")
        files = {name: {"size": len(data), "blob_id": "0"} for name, data in FILES.items()}
        (self.cache / "trees").mkdir()
        tree = json.dumps({"format_version": 1, "files": files})
        (self.cache / "trees" / f"{self.commit}.json").write_text(tree)
        self.assert_needs_no_request()
        (folder / "generation_config.json").unlink()
        self.assertEqual(contents(self.locate()), FILES)

    def test_completing_downloads_no_second_set_of_weights(self):
        folder = self.leave_partial_cache(sharded("a.safetensors"))
        shutil.rmtree(self.cache / ".no_exist")
        self.hub.commits[self.commit][SINGLE] = b"the same weights in one file"
        self.assertLessEqual(set(EXTRAS), set(contents(self.locate())))
        self.assertFalse((folder / SINGLE).exists())

    def test_a_partial_cache_works_offline(self):
        folder = self.leave_partial_cache()
        self.assertEqual(self.locate(HF_HUB_OFFLINE="1"), folder)
        self.assertEqual(self.locate(parts=CONFIG), folder)
        self.assertEqual(self.hub.requests, [])

    def test_a_partial_cache_is_used_after_one_failed_request(self):
        folder = self.leave_partial_cache()
        for status in [(503, {}), (429, {"Retry-After": "600"}), (401, {})]:
            self.hub.status = status
            self.hub.requests.clear()
            self.assertEqual(self.locate(), folder)
            self.assertEqual(len(self.hub.requests), 1)
            self.assertRegex("".join(self.notices), f"may lack.*added_tokens.json.*{status[0]}")
        self.hub.status = None
        self.assertEqual(contents(self.locate()), FILES | EXTRAS)

    def test_a_partial_cache_is_used_when_the_hub_is_silent(self):
        folder = self.leave_partial_cache()
        with socket.create_server(("127.0.0.1", 0)) as silent:
            process = self.start(HF_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}")
            self.addCleanup(process.kill)
            process.wait(50)  # an ordinary request would be given 60 s
            self.assertEqual(self.finish(process), folder)
        self.assertRegex("".join(self.notices), "may lack.*Timeout")

    def test_a_partial_cache_is_used_when_it_cannot_be_written(self):
        folder = self.leave_partial_cache()
        (folder / "additional_chat_templates").touch()  # permissions would not stop root
        self.assertEqual(self.locate(), folder)
        self.assertRegex("".join(self.notices), "may lack.*cannot write")
