"""Which setting gets the next fresh seed, once the search is over. Pure functions of the standings.

They decide only how well the runs are spent. The verdict holds whichever runs there are.
"""

import math

from raydet.evaluation import verdict
from raydet.evaluation.standings import Entrant, Standings

FAILURES_IN_A_ROW = 3  # of the job's own values, after which the race is given up
_LEADERS = 2  # how many settings `sweep.confirm` trains again
_RUNNERS_UP = 2  # how many settings may be trained beside the favourite
_OPTIMISM = 0.3  # standard errors that are added to an estimate, so that a setting with few runs gets another
_CLOSE_ENOUGH = 0.5  # a rival that can be better by less than so many standard deviations is not worth more seeds
_ALPHA_TO_GIVE_UP = 0.005  # the chance of giving up on a setting that would have won


def next_in_the_race(standings: Standings) -> Entrant | None:
    """The most promising setting, or the job if that has fallen behind it in seeds.

    None once the answer is known, or if the runs under way must end first.
    """
    favourites = _favourites(standings)
    if not favourites or job_cannot_train(standings):
        return None
    first, *others = favourites
    job_is_behind = _seeds(standings.own) < max(1, len(first.fresh))
    if job_is_behind and not verdict.is_shown(first.gain):
        return standings.own
    # Runs that start before others have ended are chosen with less known. So they at most double what a setting has,
    # and go only to settings that one more result could put first.
    if _under_way(first) < max(1, len(first.fresh_scores)):
        return first
    margin = math.sqrt(standings.noise.variance / _seeds(first)) if standings.noise.degrees else math.inf
    close = [item for item in others[:_RUNNERS_UP] if item.estimate > first.estimate - margin]
    return next((item for item in close if not _under_way(item)), None)


def next_to_confirm(standings: Standings, seeds: int) -> Entrant | None:
    """For `sweep.confirm`: the leaders and the job all get that many `seeds`, one seed after another."""
    complete = [item for item in standings.contenders if item.has_complete_trial]
    leaders = complete[:_LEADERS] or standings.contenders[:1]
    hopeful = [item for item in leaders if not verdict.is_ruled_out(item.gain)]
    if not hopeful or job_cannot_train(standings):
        return None
    behind = min([standings.own, *hopeful], key=lambda item: len(item.fresh))
    return behind if len(behind.fresh) < seeds else None


def job_cannot_train(standings: Standings) -> bool:
    """Whether the job's own values keep failing, so that no gain over them can be measured."""
    latest = standings.own.runs[-FAILURES_IN_A_ROW:]
    return sum(trial.has_failed for trial in latest) == FAILURES_IN_A_ROW


def smallest_gain(standings: Standings, runs_left: float) -> float | None:
    """About the least that the runs left can show, if the favourite and the job share them. None if unknown."""
    known = [item for item in standings.contenders if item.gain]
    if not known or standings.noise.degrees < 3:
        return None
    favourite = max(known, key=lambda item: item.estimate)
    seeds = int(len(favourite.fresh_scores) + len(standings.own.scores) + max(runs_left, 0)) // 2
    noise = verdict.Noise(standings.noise.variance, standings.noise.degrees + int(max(runs_left, 0)))
    alpha = verdict.seed_alpha(standings.challengers.index(favourite), seeds)
    return math.hypot(noise.times(2 / seeds).margin(alpha), favourite.image_margin or 0)


def _favourites(standings: Standings) -> list[Entrant]:
    """The settings that more seeds could tell something about, the most promising first."""
    spread = math.sqrt(standings.noise.variance)

    def promise(item: Entrant) -> float:
        return item.estimate + _OPTIMISM * spread / math.sqrt(max(_seeds(item), 1))

    ranked = sorted(standings.contenders, key=promise, reverse=True)
    winner = standings.winner
    if winner:
        rivals = [item for item in ranked if item is not winner and _may_beat_the_winner(item, winner, spread)]
        winner_is_behind = rivals and _seeds(winner) < _seeds(rivals[0])
        return [winner, *rivals] if winner_is_behind else rivals
    hopeful = [item for item in ranked if _may_beat_the_job(item, standings)]
    # The verdict needs two seeds of the job, and two fresh ones of some setting, to say anything.
    can_conclude = len(standings.own.scores) >= 2 and any(len(item.fresh_scores) >= 2 for item in ranked)
    return hopeful if hopeful or can_conclude else ranked[:1]


def _may_beat_the_job(item: Entrant, standings: Standings) -> bool:
    own, noise = standings.own, standings.noise
    if not noise.degrees or not own.scores:
        return True
    best_case = item.estimate - own.estimate + noise.times(_variance_factor(item, own)).margin(_ALPHA_TO_GIVE_UP)
    return best_case > (item.image_margin or 0) and not verdict.is_ruled_out(item.gain)


def _may_beat_the_winner(rival: Entrant, winner: Entrant, spread: float) -> bool:
    best_case = rival.estimate - winner.estimate + spread * math.sqrt(_variance_factor(rival, winner))
    return best_case > _CLOSE_ENOUGH * spread and not verdict.is_ruled_out(rival.gain)


def _variance_factor(one: Entrant, other: Entrant) -> float:
    """The variance of the difference between their estimates, as a multiple of one run's."""
    return 1 / max(len(one.scores), 1) + 1 / max(len(other.scores), 1)


def _under_way(item: Entrant) -> int:
    return sum(trial.is_under_way for trial in item.fresh)


def _seeds(item: Entrant) -> int:
    return len(item.scores) + _under_way(item)
