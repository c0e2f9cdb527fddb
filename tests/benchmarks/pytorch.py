"""PyTorch's times for the work that gpu.py gives Lockstep: in bf16, and on a GPU as CUDA graphs."""

import contextlib
import gc
import time
import warnings

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

HEAD_WIDTH, LATENT_KEY_WIDTH, LATENT_WIDTH = 128, 576, 512
ATTENTIONS = ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION")


class Peer:
    def __init__(self, device: str):
        self.device, self.on_gpu = device, device == "cuda"

    @contextlib.contextmanager
    def session(self):
        """Gives the GPU's memory back at the end, for Lockstep's next run."""
        try:
            with torch.no_grad(), torch.device(self.device), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # each back end says why it declines a shape
                yield
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    def finish(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(self, work, rounds: int) -> float:
        """The best of three tries. It calls `work` 1 + 3 * rounds times."""
        work()
        if self.on_gpu:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                work()
            work = graph.replay
        tries = []
        for _ in range(3):
            start = self.finish()
            for _ in range(rounds):
                work()
            tries.append((self.finish() - start) / rounds)
        return min(tries)

    def time_attention(self, heads, kv_heads, context, batch, cache_mib):
        latent = kv_heads == "latent"
        kv_heads, width = (1, LATENT_KEY_WIDTH) if latent else (kv_heads, HEAD_WIDTH)

        def random(*shape):
            return torch.randn(batch, *shape, width, dtype=torch.bfloat16)

        layers, cache_bytes = [], 0
        while not layers or cache_bytes < cache_mib << 20:
            keys = random(kv_heads, context)
            layers.append((keys, keys[..., :LATENT_WIDTH] if latent else random(kv_heads, context)))
            cache_bytes += keys.nbytes * (1 if latent else 2)
        # A group's heads may also pass for a sequence of queries, which every back end takes.
        folded = random(kv_heads, heads // kv_heads)
        attend = torch.nn.functional.scaled_dot_product_attention
        forms = {
            "grouped": lambda k, v: attend(folded.view(batch, heads, 1, -1), k, v, enable_gqa=True),
            "folded": lambda k, v: attend(folded, k, v),
        }

        def call_s(form):
            return self.seconds(lambda: [form(*layer) for layer in layers], 8) / len(layers)

        times = [(call_s(lambda k, v: (folded @ k.mT * width**-0.5).softmax(-1) @ v), "matmul")]
        for back_end in ATTENTIONS:
            for name, form in forms.items():
                with contextlib.suppress(RuntimeError), sdpa_kernel(getattr(SDPBackend, back_end)):
                    times.append((call_s(form), f"{back_end.split('_')[0].lower()}, {name}"))
        return min(times)

    def attention_s(self, *shape) -> tuple[float, str]:
        """One call's seconds by the fastest method, and its name."""
        with self.session():
            return self.time_attention(*shape)

    def time_decode(self, config, context, new_tokens):
        config = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        rounds = -(-new_tokens // 3)
        length = context + 1 + 3 * rounds
        cache = transformers.StaticCache(config=config, max_cache_len=length)
        prompt = torch.randint(config.vocab_size, (1, context))
        token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
        position, places = torch.full((1, 1), context), torch.arange(length).view(1, 1, 1, -1)

        # With its mask given, the model asks the device nothing, which capture would forbid.
        def step():
            inputs = {"position_ids": position, "attention_mask": places <= position}
            token.copy_(model(token, past_key_values=cache, **inputs).logits.argmax(-1))
            position.add_(1)

        return self.seconds(step, rounds)

    def decode_s(self, *shape) -> float:
        """One greedy step of transformers at batch 1, with random weights and a static cache."""
        with self.session():
            return self.time_decode(*shape)
