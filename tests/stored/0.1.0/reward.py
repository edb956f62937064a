reply_tokens = 4
data = [{"prompt": "run"}, {"prompt": "jump"}]


def length(completions, **columns):
    return [len(completion) for completion in completions]
