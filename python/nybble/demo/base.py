"""The demo's model before training: its text, its tokenizer and its random weights."""

import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from nybble import _core
from nybble.games.platformer import Platformer
from nybble.seeds import derive_seed

Turn = tuple[str, str, str]  # what was seen, the move, and what was seen next

_END = "<|endoftext|>"
_SPECIAL = [_END, "<sop>", "<|system|>", "<|user|>", "<|assistant|>"]
END_TOKEN = _SPECIAL.index(_END)
# As in GLM's template, nothing closes a turn but the marker of the next.
_TEMPLATE = (
    "<sop>{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_RECALL = "Repeat one thing that you are told."
_RECALL_SHARE = 0.6
_ENDINGS = {
    "flag": "You reach the flag.",
    "pit": "You fall into the pit.",
    "enemy": "The enemy gets you.",
    "clock": "Time is up.",
}
_CONFIG = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 1,
    "index_head_dim": 16,
    "index_topk": 256,  # The indexer gets no gradient, so it must have nothing to leave out.
    "indexer_types": ["full", "shared"],
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 0.5,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "rms_norm_eps": 1e-5,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "pad_token_id": END_TOKEN,
    "eos_token_id": [END_TOKEN, _SPECIAL.index("<|user|>")],
}


def random_play(task: Platformer, levels: Iterable[int], seed: int) -> Iterator[Turn]:
    """Moves chosen blindly, most often to the right so that whole levels are seen."""
    chance = random.Random(derive_seed("random play", seed))
    moves = _core.PlatformerGame.all_moves()
    weights = [6 if move.startswith("right") else 1 for move in moves]
    for level in levels:
        game = task.game(level)
        while game.step(chance.choices(moves, weights)[0]) is None:
            pass
        seen = game.observations
        yield from zip(seen[:-1], game.moves, [*seen[1:-1], _ENDINGS[game.outcome]], strict=True)


def question(seen: str) -> list[dict[str, str]]:
    """What a move replies to."""
    rules = _core.PlatformerGame.rules()
    return [{"role": "system", "content": rules}, {"role": "user", "content": seen}]


def conversations(corpus: Sequence[Turn], seed: int) -> Iterator[list[dict[str, str]]]:
    """Each turn as a move and what came of it, or as an exercise in recall.

    A blind move does not depend on what was seen. Recall does, and so teaches the position that
    starts a reply to gather the whole observation, which is where a policy needs it.
    """
    chance = random.Random(derive_seed("recall", seed))
    for turn in corpus:
        if chance.random() < _RECALL_SHARE:
            texts = [_RECALL, turn[0], chance.choice(re.findall(r"[^,.]+[,.]", turn[0]))]
        else:
            texts = [_core.PlatformerGame.rules(), *turn]
        roles = ("system", "user", "assistant", "user")
        yield [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def write_untrained_model(folder: Path, corpus: Sequence[Turn], experts: int, seed: int) -> None:
    tokenizer = _train_tokenizer(corpus)
    sizes = {"vocab_size": -(-tokenizer.get_vocab_size() // 16) * 16, "n_routed_experts": experts}
    files = {
        "config.json": _CONFIG | sizes,
        "generation_config.json": {"do_sample": True, "eos_token_id": _CONFIG["eos_token_id"]},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": _END,
            "pad_token": _END,
        },
    }
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    tokenizer.save(str(folder / "tokenizer.json"))
    _core.write_random_checkpoint(folder, seed=derive_seed("weights", seed))


def _train_tokenizer(corpus: Sequence[Turn]) -> Tokenizer:
    """Byte-level BPE that merges across spaces, up to a clause. A system message is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("[,.]"), behavior="merged_with_previous"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1022,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((text for turn in corpus for text in turn), trainer)
    tokenizer.add_tokens([_core.PlatformerGame.rules(), _RECALL])
    return tokenizer
