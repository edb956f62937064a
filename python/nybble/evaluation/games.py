"""The platformer's flag rate."""

from nybble._core import Mean, PlatformerGame, Rate
from nybble.evaluation.results import Evaluation, summarized
from nybble.games.nes import Nes
from nybble.games.platformer import Platformer, evaluate
from nybble.model import Model
from nybble.play.episodes import Rollout


def platformer(
    model: Model,
    task: Platformer | Nes | None = None,
    *,
    episodes: int = 200,
    temperature: float = 1.0,
    thinking_tokens: int = 0,
    seed: int = 0,
) -> Evaluation:
    """Plays held-out levels once each, or the task's level file or ROM `episodes` times."""
    games: list[Rollout[PlatformerGame]] = []
    figures = evaluate(
        model,
        task,
        episodes=episodes,
        seed=seed,
        temperature=temperature,
        thinking_tokens=thinking_tokens,
        keep=games,
    )
    measures: dict[str, Rate | Mean] = {
        "flag_rate": Rate([played.game.outcome == "flag" for played in games]),
        "reward": Mean([played.reward for played in games], [1] * len(games)),
    }
    items = [{"outcome": p.game.outcome, "reward": p.reward, "moves": p.game.moves} for p in games]
    levels = [task.rom_hash if isinstance(task, Nes) else p.game.level.text for p in games]
    return summarized(measures, figures, items, levels)
