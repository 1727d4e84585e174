"""Fix a search's sample, levels and plan."""

from collections.abc import Iterator

from classifier.data import SIZE_FIGURE
from classifier.search.candidates import CONFIGURATIONS, count_candidates
from classifier.search.planner import create_plan
from classifier.search.sampling import MAX_FIGURES, MAX_FIRMS, MIN_FIRMS, SearchSample
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.features.leakage import exclude_leaky_features, get_usable_features
from finbins_web.features.selectors import FeatureSelection, read_training_set
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import build_code_tree
from finbins_web.register.services.features import normalize_feature_name
from finbins_web.search.evaluation import estimate_evaluation_seconds
from finbins_web.search.formatting import format_duration, format_level
from finbins_web.search.models import MAX_SEARCH_SECONDS, Search, SearchOptions, StoredSample


def prepare_search(search: Search) -> None:
    """Store the sample, plan, estimate and notes of `search`, or raise if it cannot run."""
    options = search.get_options()
    exclusion_reasons = exclude_leaky_features(search.scheme)
    sample = _build_sample(search.scheme, options, exclusion_reasons)
    levels = _select_levels(sample, options)
    level_sizes = {level: sample.get_level_size(level) for level in levels}
    figure_count = len(sample.figure_names)
    configurations = options.configurations or list(CONFIGURATIONS)
    states = create_plan(
        level_sizes, figure_count, configurations, options.enumeration_budget_seconds
    )
    if not any(state.is_requested for state in states):
        raise InvalidInputError(
            f"There are too few figures ({figure_count}) for {', '.join(configurations)}."
        )
    search.figures = sample.figure_names
    search.sizes = [
        {
            "level": level,
            "firms": firm_count,
            "codes": code_count,
            "test_firms": len(sample.get_test_rows(level)),
        }
        for level, (firm_count, code_count) in level_sizes.items()
    ]
    search.set_states(states)
    scoring_seconds = sum(state.estimated_seconds for state in states)
    search.estimated_seconds = scoring_seconds + estimate_evaluation_seconds(search)
    if search.estimated_seconds > MAX_SEARCH_SECONDS:
        raise InvalidInputError(
            f"This search would take about {format_duration(search.estimated_seconds)} of one "
            f"core, and the limit is {format_duration(MAX_SEARCH_SECONDS)}. Allow beam search, or "
            "ask for fewer levels, configurations or figures."
        )
    search.notes = [
        f"{name} is left out: {reason.rstrip('.')}." for name, reason in exclusion_reasons.items()
    ]
    search.notes += _describe_omissions(sample, options, levels)
    search.save()
    StoredSample.objects.create(search=search, content=sample.to_bytes())


def _build_sample(
    scheme: Scheme, options: SearchOptions, exclusion_reasons: dict[str, str]
) -> SearchSample:
    usable_figures = get_usable_features().figures
    requested_names = {normalize_feature_name(name): name for name in options.figures}
    usable_keys = {normalize_feature_name(name) for name in (*usable_figures.values(), SIZE_FIGURE)}
    if unknown_keys := sorted(requested_names.keys() - usable_keys):
        problems = {
            normalize_feature_name(name): f"is left out: {reason}"
            for name, reason in exclusion_reasons.items()
        }
        problem = problems.get(unknown_keys[0], "is not a figure of the register")
        raise InvalidInputError(f'"{requested_names[unknown_keys[0]]}" {problem.rstrip(".")}.')
    selected_keys = requested_names or usable_keys
    figures = {
        pk: name
        for pk, name in usable_figures.items()
        if normalize_feature_name(name) in selected_keys
    }
    if len(figures) > MAX_FIGURES:
        raise InvalidInputError(
            f"A search takes up to {MAX_FIGURES:,} figures, and the register has "
            f"{len(figures):,}. Name those to search."
        )
    data = read_training_set(scheme, FeatureSelection(figures, []), max_firms=MAX_FIRMS)
    if not data.codes:
        raise InvalidInputError(
            "No firm has a code from a person or a source, so there is nothing to learn."
        )
    if normalize_feature_name(SIZE_FIGURE) not in selected_keys:
        data.firms.latest[:, data.firms.figure_names.index(SIZE_FIGURE)] = float("nan")
    sample = SearchSample.from_firms(data.firms, data.codes, build_code_tree(scheme))
    if not sample.figure_names:
        raise InvalidInputError(
            "There is nothing to search: no figure varies among the firms with a code."
        )
    return sample


def _select_levels(sample: SearchSample, options: SearchOptions) -> list[int]:
    """Default to the searchable ones of the lowest three levels, or else the lowest searchable."""
    searchable = [level for level in sample.codes if sample.is_searchable(level)]
    unsearchable = [level for level in options.levels if level not in searchable]
    if unsearchable or not searchable:
        location = f" at {format_level(unsearchable[0])}" if unsearchable else ""
        raise InvalidInputError(
            f"Too few firms have figures and a code{location}. A search needs {MIN_FIRMS} firms, "
            "and two codes with three firms each."
        )
    default_levels = [level for level in list(sample.codes)[-3:] if level in searchable]
    return options.levels or default_levels or searchable[-1:]


def _describe_omissions(
    sample: SearchSample, options: SearchOptions, levels: list[int]
) -> Iterator[str]:
    for level in [] if options.levels else list(sample.codes)[-3:]:
        if level not in levels:
            yield f"Too few firms or codes have {format_level(level)} to search that level."
    for configuration in options.configurations or CONFIGURATIONS:
        if not count_candidates(configuration, len(sample.figure_names)):
            yield f"There are too few figures for the configuration {configuration}."
