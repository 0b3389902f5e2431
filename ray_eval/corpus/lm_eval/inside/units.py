"""Divides what lm-eval has loaded into corpora, and gives each one's metrics."""

import json
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from lm_eval.api.group import Group as TheirGroup

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.lm_eval.exchange import Aggregate, Grades, Group, Responses
from ray_eval.corpus.lm_eval.inside.members import Member
from ray_eval.corpus.lm_eval.inside.requests import records_of


@dataclass(frozen=True)
class Unit:
    """A task, or a group whose questions lm-eval pools. Its questions are numbered throughout."""

    name: str
    members: list[Member]
    suites: tuple[Group, ...]
    pooled: TheirGroup | None = None

    def render(self) -> tuple[bytes, str, int]:
        """Returns its lines, a hash of its grading, and how many questions have no right choice."""
        lines = []
        grading: list[object] = [self._group_metrics()]
        unanswerable = 0
        for member in self.members:
            records, outcome = records_of(member)
            grading += [member.grading_code(), outcome]
            for number, record in enumerate(records):
                names = {"id": f"{member.name}/{number}", "task": member.name}
                lines.append(json.dumps(record | (names if self.pooled else {"id": number})))
                unanswerable += record.get("rights") == []
        return "\n".join(lines).encode(), digest(grading), unanswerable

    def grade(self, responses: dict[int, Responses], is_sample: bool) -> Grades:
        """A sample's questions have unequal weights, which only a mean can allow for."""
        values: dict[str, dict[int, float | None]] = defaultdict(dict)
        aggregates: dict[Aggregate, float | None] = {}
        sizes = {}
        first = 0
        for member in self.members:
            own = {n: responses[first + n] for n in range(len(member)) if first + n in responses}
            if member.is_text and not is_sample:
                own |= _of_empty_texts(member, own)
            sizes[member.name] = len(own)
            for metric, items in _items_of(member, own).items():
                of_mean = member.values_of_mean(metric, list(items.values()))
                if of_mean:
                    values[metric] |= {first + n: v for n, v in zip(items, of_mean, strict=True)}
                value = None if is_sample else member.aggregate(metric, list(items.values()))
                aggregate = Aggregate(
                    task=member.name,
                    metric=metric,
                    members=(member.name,),
                    is_by_size=True,
                    is_mean=bool(of_mean),
                    higher_is_better=member.higher_is_better(metric),
                )
                aggregates[aggregate] = value
            first += len(member)
        by_question = {metric: list(map(own.get, responses)) for metric, own in values.items()}
        return Grades(by_question, dict(self._of_groups(aggregates, sizes)) | aggregates)

    def _group_metrics(self) -> list[tuple[str, str, list[str], bool]]:
        """Lists each aggregate's group, metric and tasks, and whether those count by size."""
        groups = [self.pooled, *self.pooled.get_all_groups()] if self.pooled else []
        return [
            (group.name, one.metric, _tasks_in(group), bool(one.weight_by_size))
            for group in groups
            for one in group.aggregate_metric_list or ()
        ]

    def _of_groups(
        self, of_members: dict[Aggregate, float | None], sizes: dict[str, int]
    ) -> Iterator[tuple[Aggregate, float | None]]:
        for group, metric, tasks, is_by_size in self._group_metrics():
            parts = [one for one in of_members if one.metric == metric and one.task in tasks]
            if not parts or not (is_by_size or all(sizes[task] for task in tasks)):
                continue
            weights = [sizes[part.task] if is_by_size else 1 for part in parts]
            known = [value for part in parts if (value := of_members[part]) is not None]
            value = None
            if len(known) == len(parts):
                value = sum(v * w for v, w in zip(known, weights, strict=True)) / sum(weights)
            aggregate = parts[0]._replace(
                task=group,
                members=tuple(part.task for part in parts),
                is_by_size=is_by_size,
                is_mean=all(part.is_mean for part in parts),
            )
            yield aggregate, value


def _items_of(member: Member, responses: dict[int, Responses]) -> dict[str, dict[int, Any]]:
    """Returns each metric's items, by their questions' numbers."""
    items: dict[str, dict[int, Any]] = defaultdict(dict)
    for number in sorted(responses):
        for metric, item in member.results(number, responses[number]).items():
            items[metric][number] = item
    return items


def _of_empty_texts(member: Member, scored: Container[int]) -> dict[int, Responses]:
    """They are not scored, but lm-eval counts their words, unless a selection has left some out."""
    missing = [number for number in range(len(member)) if number not in scored]
    are_empty = not any(member.task.doc_to_target(member.doc(number)) for number in missing)
    return {number: [0.0] for number in missing} if are_empty else {}


def units_of(
    loaded: Any, members: dict[str, Member], suites: tuple[Group, ...] = (), may_pool: bool = True
) -> Iterator[Unit]:
    """Takes a task or a group. An aggregate is always over a group's tasks, not its subgroups."""
    if not isinstance(loaded, TheirGroup):
        yield Unit(loaded.task_name, [members[loaded.task_name]], suites)
        return
    own = [members[name] for name in _tasks_in(loaded)]
    aggregates = loaded.aggregate_metric_list or ()
    is_pooled = any(one.weight_by_size for one in aggregates)
    averaged = tuple(one.metric for one in aggregates if not one.weight_by_size)
    are_alike = len({member.is_text for member in own}) == 1
    if is_pooled and are_alike and may_pool:
        yield Unit(loaded.name, own, suites, loaded)
        return
    if are_alike and (averaged or not suites):
        suites = (*suites, Group(loaded.name, averaged))
    for child in loaded:
        yield from units_of(child, members, suites, may_pool and not averaged)


def _tasks_in(group: TheirGroup) -> list[str]:
    return list(dict.fromkeys(task.task_name for task in group.get_all_tasks()))
