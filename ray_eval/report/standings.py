"""Makes the findings that rank models or recipes, on a corpus or on a suite."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ray_eval.analysis.boards import Board
from ray_eval.analysis.compare import Compared
from ray_eval.analysis.compare_runs import compare_runs
from ray_eval.analysis.recipes import Recipe, Side, Step, not_counted
from ray_eval.analysis.scores import Score
from ray_eval.analysis.standings import RecipeRanking, Standing, SuiteBoard
from ray_eval.core.errors import InputError
from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Finding, Table, quote, table
from ray_eval.report.findings import interval_phrase, is_significant
from ray_eval.report.formats import listed, noted, number, percent, plural, score_text, short
from ray_eval.report.labels import marks_of
from ray_eval.report.seeds import names_of, scope_of
from ray_eval.store.files import StoreError
from ray_eval.store.store import Store


def place_of(board: Board, boards: Sequence[Board]) -> str:
    """Names its corpus within a sentence, and its windows if other boards have other ones."""
    corpus = board.best.corpus
    has_others = len({other.protocol_label for other in boards if other.best.corpus == corpus}) > 1
    return noted(quote(corpus), board.protocol_label if has_others else "")


def leaderboard_finding(board: Board, place: str, store: Store) -> Finding:
    """Says which model is best, by how much, and whether that is beyond chance."""
    standings = [
        Standing(Side.alone(Score((result,))), result.rank, result.is_tied)
        for result in board.contenders
        if result.rank
    ]
    if not standings:
        return Finding([f"On {place}, no model has a score that can be ranked."])
    first = quote(_marked(standings[0].side))
    among = plural(sum(result.rank is not None for result in board.results), "model")
    is_of_series = len(board.series) > 1 and len(board.series[0]) > 1
    which = ", the best outside its series" if is_of_series else ""
    return Finding(_leader(place, first, standings, among, (), store, which))


def recipes_finding(ranking: RecipeRanking, place: str, title: str, store: Store) -> Finding:
    """`place` names the corpus or the suite, within a sentence."""
    step, standings, recipes = ranking
    at = "" if step is None else f" at step {step:,}"
    best = standings[0].side
    first = f"{'the recipe ' if best.is_of_training else ''}{quote(_marked(best))}"
    ranked = {one.side.name for one in standings}
    behind = {one.name: one.runs_without(step) for one in recipes if one.name in ranked}
    lacking = behind.pop(best.name)
    if lacking:
        sentences = [
            f"On {place}{at}, {first} ranks first, with {_score(best)}.",
            f"That is no verdict on it, since it leaves out {names_of(lacking)}, which may have "
            "diverged or may still be training.",
        ]
    else:
        sentences = _leader(
            place + at, first, standings, plural(len(standings), "recipe"), recipes, store
        )

    absent = [recipe.name for recipe in recipes if recipe.name not in ranked]
    if absent:
        sentences.append(f"Not ranked, for having no result there: {names_of(absent)}.")
    left_out = [run for runs in behind.values() for run in runs]
    if left_out:
        sentences.append(f"Left out, for having no result there: {names_of(left_out)}.")
    sentences += [f"Not counted, {why}: {names_of(names)}." for why, names in not_counted(recipes)]
    sentences += _later_step(recipes, step)
    note = (
        "Each recipe has the mean of its runs. A tie (=) means that it cannot be told from the "
        "first of its rank, allowing for the runs, the documents and the number of recipes."
    )
    figure = _table(standings, (), "recipe")
    return Finding(sentences, figures=[replace(figure, title=short(title + at), note=note)])


def suite_finding(board: SuiteBoard, place: str, title: str, store: Store) -> Finding:
    """Says which model is best on a suite, above a table of the models by its members."""
    if board.standings:
        first = quote(_marked(board.standings[0].side))
        among = plural(len(board.standings), "model")
        sentences = _leader(place, first, board.contenders, among, (), store)
    else:
        sentences = [f"On {place}, no model has every member."]
    if board.unscored:
        sentences.append(no_score(board.unscored))
    figure = _table(board.contenders, board.unscored, "model")
    note = "The score is the mean bits per byte. Lower is better."
    if board.suite.is_of_tasks:
        note = "The score is the mean of (accuracy − chance) / (1 − chance). Higher is better."
    if not board.suite.is_above_chance:
        note = "The score is the mean accuracy. Higher is better."
    if len(board.contenders) < len(board.standings):
        note += " Each series is shown by its best checkpoint."
    return Finding(sentences, figures=[replace(figure, title=short(title), note=note)])


def no_score(scores: Sequence[Score]) -> str:
    names = list(dict.fromkeys(score.first.model for score in scores))
    return f"No score, for lack of a member: {names_of(names)}."


def _later_step(recipes: Sequence[Recipe], step: Step) -> list[str]:
    """Names the recipes that could be compared at a later step than the ranking's."""
    present = Counter(later for recipe in recipes for later in recipe.counts)
    last = max((later for later, count in present.items() if count > 1), default=0)
    if last <= (step or 0):
        return []
    names = names_of([recipe.name for recipe in recipes if last in recipe.counts])
    return [
        f"Runs of {names} reach step {last:,}, where `ray-eval compare --step` can compare them."
    ]


def _leader(
    place: str,
    first: str,
    standings: Sequence[Standing],
    among: str,
    peers: Sequence[Recipe],
    store: Store,
    which: str = "",
) -> list[str]:
    """`first` names the first, `which` follows the second's name, and `among` counts all."""
    best = standings[0].side
    if len(standings) == 1:
        return [f"On {place}, {first} has {_score(best)}{_own_spread(best)}."]
    second = standings[1].side
    try:
        compared = compare_runs(second, best, peers, store, is_text_only=True)
    except (InputError, StoreError) as error:
        return [f"On {place}, {first} ranks first, with {_score(best)}.", quote(str(error))]

    other = quote(_marked(second))
    change = compared.estimates[compared.score_measure].value
    if change is not None and round(change, 12) == 0:
        return [f"On {place}, {first} and {other} tie, with {_score(best)}."]
    is_tied = standings[1].rank == 1
    lead = f"{_score(best)}: {_lead(compared, other + which)}."
    if is_significant(compared) and not is_tied:
        verdict = [f"On {place}, {first} is best, with {lead}"]
    else:
        verdict = [f"On {place}, none is clearly best.", f"The first is {first}, with {lead}"]
    if compared.seed_noise and not compared.is_of_recipes:
        among += " and the luck of a run"
    are_two_runs = best.scores[0].first.run != second.scores[0].first.run
    are_trained = best.is_of_training and second.is_of_training
    has_luck = compared.is_of_recipes or (are_two_runs and are_trained)
    return [
        *verdict,
        _chance(compared, is_tied, among),
        *(scope_of(compared) if has_luck else ()),
        *(_own_contexts(compared) if _fills_a_context(best, second) else ()),
    ]


def _lead(comparison: Compared, second: str) -> str:
    """Says how far the candidate, which ranks first, is ahead of the reference."""
    change = comparison.estimates[comparison.score_measure]
    if not comparison.is_task:
        value, high, low = (_scaled(end, -1, 4) for end in change)
        lead = f"{value} lower"
    elif comparison.suite:
        value, low, high = (_scaled(end, 1, 4) for end in change)
        lead = f"{value} higher"
    else:
        value, low, high = (_scaled(end, 100, 2) for end in change)
        lead = f"{value} points higher"
    lead += f" than {second}"
    return lead if "–" in (low, high) else f"{lead} ({interval_phrase(comparison, low, high)})"


def _scaled(value: float | None, factor: int, digits: int) -> str:
    if value is None:
        return "–"
    return number(factor * value + 0, digits)  # adding 0 turns -0.0 into 0.0


def _chance(comparison: Compared, is_tied: bool, among: str) -> str:
    """`among` counts all that were ranked, such as "5 models"."""
    if comparison.deciding_p_value is None:
        return "There is too little text to tell whether that is chance."
    if not is_significant(comparison):
        return "That is within chance."
    if not is_tied:
        return "That is beyond chance."
    return f"That is beyond chance for this pair alone, but a tie after correcting for all {among}."


def _fills_a_context(*sides: Side) -> bool:
    scores = (score for side in sides for score in side.scores)
    return any(result.full_context_share for score in scores for result in score.results)


def _own_contexts(comparison: Compared) -> list[str]:
    """A suite's tasks may each have another context, so it has none to name."""
    is_of_tasks = comparison.suite and comparison.is_task
    if is_of_tasks or comparison.context == comparison.reference_context:
        return []
    return [
        f"Each had its own context: {comparison.context:,} tokens for "
        f"{quote(comparison.candidate)}, and {comparison.reference_context:,} for "
        f"{quote(comparison.reference)}."
    ]


def _marked(side: Side) -> str:
    return noted(side.name, _marks(side.scores))


def _marks(scores: Sequence[Score]) -> str:
    """Returns the marks of the result that is the smallest sample, or else is outdated."""
    results = (result for score in scores for result in score.results)
    return marks_of(min(results, key=lambda one: (one.share_scored, not one.outdated)))


def _write(value: float | None, score: Score) -> str:
    return score_text(value, score.first.is_task and not score.suite)


def _score(side: Side) -> str:
    score = side.scores[0]
    value = _write(side.value, score)
    if not score.first.is_task:
        text = f"{value} bits per byte"
    else:
        text = f"a score of {value}" if score.suite else f"an accuracy of {value}"
    return f"{text} over {len(side.scores)} runs" if len(side.scores) > 1 else text


def _own_spread(side: Side) -> str:
    score = side.scores[0]
    if len(side.scores) > 1:
        low, high = (_write(pick(side.values), score) for pick in (min, max))
        return f", which range from {low} to {high} by the luck of their seeds"
    if score.interval.low is None:
        return ""
    _, low, high = (_write(end, score) for end in score.interval)
    return f" (95% interval {low} to {high})"


def _table(standings: Sequence[Standing], unscored: Sequence[Score], kind: str) -> Table:
    """Gives recipes their runs' spread, models their intervals, and a suite its members."""
    ranked = [(one.side, f"{one.rank}=" if one.is_tied else str(one.rank)) for one in standings]
    ranked += [(Side.alone(score), "–") for score in unscored]
    example = ranked[0][0].scores[0]
    members = example.suite.members if example.suite else ()

    averaged = (
        [name for name in members[0].averaged if name != members[0].measure] if members else []
    )

    def of_aggregate(side: Side, name: str) -> Cell:
        own = (one for score in side.scores for one in score.metrics or () if one.metric == name)
        values = [one.value for one in own if one.value is not None]
        return cells.figure(statistics.fmean(values) if values else None, 4)

    def figure(value: float | None, style: str = "") -> Cell:
        return Cell(_write(value, example), style=style, value=value)

    def of_member(side: Side, corpus: str) -> Cell:
        values = [
            part.value
            for score in side.scores
            for result, part in zip(score.results, score.parts, strict=True)
            if result.corpus == corpus and part.value is not None
        ]
        mean = statistics.fmean(values) if values else None
        return Cell(percent(mean) if example.first.is_task else _write(mean, example), value=mean)

    rows = []
    for side, rank in ranked:
        row = [Cell(rank, style="rank"), cells.name(side.name, _marks(side.scores))]
        if kind == "recipe":
            spread = statistics.stdev(side.values) if len(side.scores) > 1 else None
            row += [figure(side.value, "strong"), cells.counted(len(side.scores)), figure(spread)]
        else:
            interval = side.scores[0].interval
            row.append(cells.with_interval(interval, lambda end: _write(end, example), "strong"))
        row += [of_aggregate(side, name) for name in averaged]
        rows.append([*row, *(of_member(side, member.corpus) for member in members)])

    measure = "score" if example.suite else "accuracy"
    headers: list[str | Cell] = [Cell("rank", style="rank"), kind]
    headers.append(measure if example.first.is_task else "bits/byte")
    if kind == "recipe":
        headers += ["runs", "SD of runs"]
    headers += [Cell(f"mean {quote(short(name))}") for name in averaged]
    for member in members:
        marks = ["norm"] if member.measure == "acc_norm" else []
        marks += {
            f"first {result.max_documents:,}"
            for result in example.results
            if result.corpus == member.corpus and result.max_documents
        }
        headers.append(Cell(noted(quote(short(member.corpus)), listed(*marks))))
    return replace(table(headers, rows, names=2, folding=(1,)), repeated=2)
