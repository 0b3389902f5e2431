"""Finds the members of a job's suites among its corpora."""

from collections.abc import Sequence
from dataclasses import replace

from ray_eval.core.errors import InputError, suggest
from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.lm_eval.exchange import Group
from ray_eval.corpus.lm_eval.rendered import RenderedCorpus
from ray_eval.spec.job import Job, Suite, goes_by
from ray_eval.store.records import Member
from ray_eval.store.suites import ResolvedSuite


def suites_of(job: Job, corpora: Sequence[CorpusFiles]) -> list[ResolvedSuite]:
    """Takes the job's corpora in its order. Several tasks are a suite even if it names none."""
    suites = [_resolved(name, suite, job, corpora) for name, suite in job.suites.items()]
    suites += [suite for suite in _of_groups(corpora) if suite.name not in job.suites]
    # A group with a score of its own may have dozens of members, which would drown the others.
    averaged = {one.corpus for suite in suites for one in suite.members if one.averaged}
    counted = [one for one in corpora if one.given.task and one.name not in averaged]
    tasks = tuple(dict.fromkeys(map(_member, counted)))
    is_named = any(_names(suite.members) == _names(tasks) for suite in suites)
    if len(tasks) > 1 and not is_named:
        taken = {suite.name for suite in suites} | {corpus.name for corpus in corpora}
        suites.append(ResolvedSuite("all tasks" if "tasks" in taken else "tasks", tasks))
    return suites


def _resolved(name: str, suite: Suite, job: Job, corpora: Sequence[CorpusFiles]) -> ResolvedSuite:
    if any(corpus.name == name for corpus in corpora):
        raise InputError(f"{name!r} is both a suite and a corpus. Give the suite another name.")
    listed = [
        (one, member) for member in suite.corpora for one in _find(member, name, job, corpora)
    ]
    members = [one for one, _ in listed]
    tasks = [one for one in members if one.given.task]
    texts = [one for one in members if not one.given.task]
    if tasks and texts:
        raise InputError(
            f"The suite {name!r} mixes the task {tasks[0].name} with the text {texts[0].name}, and "
            "their scores have no mean. Make a suite of each kind."
        )
    if texts and suite.acc_norm:
        raise InputError(f"The suite {name!r} holds text, which has no acc_norm. Remove that key.")
    if len({one.fingerprint for one in members}) < len(members):
        raise InputError(f"The suite {name!r} has one corpus twice. List each once.")
    normalized = suite.corpora if suite.acc_norm is True else suite.acc_norm or ()
    return ResolvedSuite(name, tuple(_member(one, given in normalized) for one, given in listed))


def _find(member: str, suite: str, job: Job, corpora: Sequence[CorpusFiles]) -> list[CorpusFiles]:
    """Returns the corpus that a suite lists so, or all of a group of lm-eval."""
    found = [one for one in corpora if one.name == member] or [
        one
        for one, given in zip(corpora, job.corpora, strict=True)
        if goes_by(given, member) or (one.grader and one.grader.loaded.name == member)
    ]
    group = [
        one
        for one in corpora
        if isinstance(one.given, RenderedCorpus)
        and (goes_by(one.given.asked, member) or member in dict(one.given.grader.loaded.suites))
    ]
    if not (found or group):
        cure = suggest(member, {corpus.name for corpus in corpora})
        raise InputError(f"The suite {suite!r} has {member!r}, which the job lacks. {cure}")
    if len(set(map(_member, found))) > 1 or (not found and _are_of_several_entries(group)):
        raise InputError(
            f"The suite {suite!r} has {member!r}, which could be several of the job's corpora. "
            "Give each its own 'name', and list that."
        )
    return found[:1] or group


def _of_groups(corpora: Sequence[CorpusFiles]) -> list[ResolvedSuite]:
    """Returns a suite for each of lm-eval's groups and tags that has several corpora."""
    groups: dict[Group, list[CorpusFiles]] = {}
    for corpus in corpora:
        if isinstance(corpus.given, RenderedCorpus):
            for group in corpus.given.suites:
                groups.setdefault(group, []).append(corpus)
    suites = []
    for (name, averaged), own in groups.items():
        is_normalized = bool(own[0].given.task) and averaged[:1] == ("acc_norm",)
        members = dict.fromkeys(_member(one, is_normalized) for one in own)
        if len(_names(list(members))) < len(members):
            raise InputError(f"The job has the group {name} twice. Give each its own 'name'.")
        if len(members) > 1:
            suites.append(
                ResolvedSuite(name, tuple(replace(one, averaged=averaged) for one in members))
            )
    return suites


def _are_of_several_entries(corpora: Sequence[CorpusFiles]) -> bool:
    return len({one.given.asked for one in corpora if isinstance(one.given, RenderedCorpus)}) > 1


def _member(corpus: CorpusFiles, is_normalized: bool = False) -> Member:
    measure = "acc_norm" if is_normalized else "acc" if corpus.given.task else "bpb"
    return Member(corpus=corpus.name, corpus_fingerprint=corpus.fingerprint, measure=measure)


def _names(members: Sequence[Member]) -> set[str]:
    return {member.corpus for member in members}
