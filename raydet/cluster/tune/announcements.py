"""What a sweep says of its plan and its cost, before it has a verdict."""

from typing import TYPE_CHECKING

from raydet.evaluation.race import smallest_gain
from raydet.evaluation.standings import Standings
from raydet.reporting.conclusion import amount
from raydet.reporting.console import Screen
from raydet.reporting.text import duration, steps_text
from raydet.run.start import announce_trackers
from raydet.store.sweep import SweepResult, as_text
from raydet.utils import paths
from raydet.utils.errors import counted

if TYPE_CHECKING:
    from raydet.cluster.tune.plan import SweepPlan


def announce(plan: "SweepPlan", state: SweepResult, screen: Screen) -> None:
    """The space, its cost, and how trials are compared."""
    search = plan.search if isinstance(plan.search, str) else type(plan.search).__name__
    screen.say(f"{paths.name(plan.folder)}: {search} search over {', '.join(plan.space)}", "bold")
    if plan.has_default_space:
        screen.say("The job has no sweep.space, so this one is made from its data:")
        for key, domain in plan.space.items():
            screen.say(f"  {key}: {as_text(getattr(domain, 'categories', None))}")
    steps = list(plan.training_steps.values())
    if plan.is_whole_grid:
        points, trainings = counted(len(plan.jobs), "point"), counted(len(steps), "training")
        screen.say(f"{points} need {trainings}, {sum(steps):,} steps in all.")
    if plan.has_budget:
        screen.say(_budget_text(plan, state))
    stopped = ""
    if plan.stops_early and len(set(steps)) > 1:
        stopped = f", and may be stopped at {', '.join(f'{float(share):.0%}' for share in plan.rungs)} of their steps"
    elif plan.stops_early:
        stopped = f", and may be stopped at {steps_text(plan.rung_steps)}"
    screen.say(f"Trials are ranked by {plan.metric}{stopped}.")
    if done := sum(trial.is_over for trial in state.runs):
        screen.say(f"Resuming: {done} of the runs so far have ended.")
    announce_trackers(plan.first.job, screen)


def _budget_text(plan: "SweepPlan", state: SweepResult) -> str:
    budget, limits, spent = plan.budget, [], []
    if plan.settings.budget:
        limits.append(f"{budget.trainings:g} trainings of {budget.length:,} steps")
        limits[-1] += f", {int(budget.trainings * budget.length):,} steps in all"
        spent.append(f"{state.steps_trained:,} steps")
    if plan.settings.time_budget_minutes:
        limits.append(f"{plan.settings.time_budget_minutes:g} minutes")
        spent.append(duration(state.seconds))
    text = f"The sweep takes at most {', and '.join(limits)}."
    if state.has_begun:
        text += f"\nSo far it has taken {' and '.join(spent)}."
    if plan.confirms:
        text += f"\nThe search gets up to {budget.search_share:.0%} of that. The rest is for confirmation runs."
    return text


def confirmation_text(plan: "SweepPlan") -> str:
    """What follows the search."""
    if plan.settings.confirm:
        return f"Confirming the leaders against your job, with {plan.settings.confirm} fresh seeds."
    return "Comparing the best settings with your job on fresh seeds."


def smallest_gain_text(state: SweepResult, runs_left: float) -> str | None:
    """None until the runs tell how much seeds differ."""
    standings = Standings.of(state)
    gain = smallest_gain(standings, runs_left)
    if not gain:
        return None
    spread = amount(state, standings.noise.variance**0.5)
    least = amount(state, gain)
    return f"Seeds differ by {spread} (one standard deviation). This budget can detect a gain of {least} or more."
