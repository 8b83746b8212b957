"""A server that answers with replies recorded from vLLM, and has a memory that a restart wipes.

Given a model, it fills the recorded completion with what plain transformers samples from the weights that it holds.
"""

import base64
import copy
import io
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import PIL.Image
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.support.chat_server import DRIP, drip
from tests.support.record_vllm import RECORDING

REPLIES = json.loads(RECORDING.read_text())
LOADING = threading.Lock()


def load(folder, adapter=None):
    """As vLLM does, it takes all of a multimodal model, and skips the names in an adapter that this does not have."""
    with LOADING:  # it patches transformers while it runs, and two at once leave the patch in place
        multimodal = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        module = kind.from_pretrained(folder)
        return peft.PeftModel.from_pretrained(module, adapter, strict_adapter_check="ignore") if adapter else module


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        self.server.before(self.path, body)
        with self.server.lock:
            reply = self.server.answer(self.path, body)
        if reply is None:
            return  # the connection closes
        status, content, *headers = reply
        if content is DRIP:
            drip(self)
            return
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for header in [("Content-Length", len(data)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, model=None, *, raw_logprobs=False, absent=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.model = f"http://127.0.0.1:{self.server_port}", model
        self.raw_logprobs, self.absent, self.lock = raw_logprobs, absent, threading.Lock()
        self.calls, self.faults, self.down, self.restarts_at = [], [], False, ()
        self.noise, self.random = 0.0, random.Random(0)  # the spread of the error in each log-prob
        self.spoil = lambda module: module  # what it makes of the weights that it is sent
        self.mixed_moe_format = True
        self.scale_out = True
        self.image_options = {}  # as --mm-processor-kwargs
        self.before = lambda path, body: None
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        self.label, self.modules = "default", {"base": self.model and load(self.model)}

    def bodies(self, path):
        return [body for called, body in self.calls if called == path]

    def answer(self, path, body):
        self.calls.append((path, body))
        if self.down:
            return None
        match path if path not in self.absent else "":
            case "/v1/models":
                status, listing = copy.deepcopy(REPLIES["models"])
                listing["data"][0] |= {"id": "base", "root": self.model}
                return status, listing
            case "/v1/completions":
                if len(self.bodies(path)) in self.restarts_at:
                    self.restart()  # with no failed connection to give it away
                if self.faults:
                    return self.faults.pop(0)
                return self.complete(body) if body["model"] in self.modules else REPLIES["no such adapter"]
            case "/inference/v1/generate":
                if not self.scale_out:
                    return 403, {"error": {"message": "Scale-out endpoints are disabled.", "code": 403}}
                if self.faults:
                    return self.faults.pop(0)
                return self.generate(body) if body["model"] in self.modules else REPLIES["no such adapter"]
            case "/reset_encoder_cache":
                return 200, ""
            case "/v1/load_lora_adapter":
                if body["lora_name"] in self.modules:
                    return REPLIES["load again"]
                module = self.model and load(self.model, body["lora_path"])
                stacked = module and module.peft_config["default"].target_parameters
                if stacked and not (self.mixed_moe_format and body.get("is_3d_lora_weight")):
                    return 500, {"error": {"message": "LoRA adapter 1 contains fused 3D MoE weights", "code": 500}}
                self.modules[body["lora_name"]] = self.spoil(module)
                return REPLIES["load"]
            case "/v1/unload_lora_adapter":
                self.modules.pop(body["lora_name"], None)
                return REPLIES["unload"]
            case "/collective_rpc":
                self.modules["base"] = self.spoil(self.model and load(body["kwargs"]["weights_path"]))
                return REPLIES["reload"]
            case "/reset_prefix_cache":
                return REPLIES["reset"]
            case "/update_weight_version":
                self.label = body["new_version"]
                return REPLIES["label"]
            case "/weight_info":
                return 200, REPLIES["info"][1] | {"weight_version": self.label}
        return REPLIES["no such route"]

    def generate(self, body):
        """For SmolVLM. Transformers' own processor writes each picture's tokens in place of its mark."""
        processor = transformers.Idefics3Processor(
            AutoImageProcessor.from_pretrained(self.model, **self.image_options),
            transformers.AutoTokenizer.from_pretrained(self.model),
            image_seq_len=4,
        )
        files = [base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"]]
        pictures = [PIL.Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        written = (processor(text="<image>", images=[each], add_special_tokens=False) for each in pictures)
        prompt = []
        for token in body["token_ids"]:
            prompt += next(written)["input_ids"][0] if token == processor.image_token_id else [token]
        pixels = processor.image_processor([pictures], return_tensors="pt")
        _, reply = self.complete({"model": body["model"], "prompt": prompt, **body["sampling_params"]}, pixels)
        [choice] = reply["choices"]
        choice["logprobs"] = {"content": [{"logprob": value} for value in choice["logprobs"]["token_logprobs"]]}
        return 200, {"choices": [choice], "prompt_token_ids": prompt}

    @torch.no_grad()
    def complete(self, body, pixels=None):
        status, reply = copy.deepcopy(REPLIES["length"])
        if module := self.modules[body["model"]]:
            generator, tokens, logprobs = torch.Generator().manual_seed(body["seed"]), [], []
            while len(tokens) < body["max_tokens"]:
                logits = module(torch.tensor([body["prompt"] + tokens]), **(pixels or {})).logits[0, -1]
                if pixels:
                    logits[module.config.image_token_id] = -1e4  # transformers would look for one more picture
                scaled = (logits / (body["temperature"] or 1e-6)).log_softmax(-1)
                tokens.append(int(scaled.exp().multinomial(1, generator=generator)))
                logprobs.append(float((logits.log_softmax(-1) if self.raw_logprobs else scaled)[tokens[-1]]))
                logprobs[-1] += self.random.gauss(0, self.noise)
            reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["token_logprobs"] = tokens, logprobs
        return status, reply
