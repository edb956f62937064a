"""An engine that writes given replies, for testing what reads them."""

from types import SimpleNamespace


class ScriptedEngine:
    """Takes a model's place. A reply that ends with "…" is cut off, and the others stop."""

    def __init__(self, model, replies):
        self._model, self._replies = model, list(replies)
        self.prompts = []
        request = model.request

        def recorded(prompt, *arguments, **options):
            self.prompts.append(model.chat.tokenizer.decode(prompt, skip_special_tokens=False))
            return request(prompt, *arguments, **options)

        model.engine, model.request = self, recorded

    def generate(self, requests, *, adapter, on_token):
        return [self._write(index, on_token) for index in range(len(requests))]

    def _write(self, index, on_token):
        reply = self._replies.pop(0)
        ending = [] if reply.endswith("…") else self._model.stop_tokens[:1]
        tokens = []
        for token in self._model.chat.encode(reply.removesuffix("…")) + ending:
            tokens.append(token)
            if on_token(index, token):
                break
        stopped = tokens[-1:] == ending
        return SimpleNamespace(tokens=tokens, logprobs=[], stopped=stopped, cached_tokens=0)
