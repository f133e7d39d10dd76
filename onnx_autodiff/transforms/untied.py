"""The source, with the merged weights that training must tell apart made separate."""

from __future__ import annotations

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.training.homes import prepare_with_homes
from onnx_autodiff.training.options import TrainingOptions
from onnx_autodiff.training.ties import find_ties, is_running_statistic, untie


def untied(source: ModelLike, options: TrainingOptions) -> ModelLike:
    """Running statistics are always untied for training, since each node moves its own."""
    if not (options.untie or options.optimizer):
        return source
    model = working_copy(source)
    ties = find_ties(model)
    chosen = {value for value in ties if options.optimizer and is_running_statistic(value, model)}
    if options.untie:
        prepared, homes = prepare_with_homes(model)
        catalogue = Catalogue(prepared)
        by_name = {name: home for name, home in homes.items() if home in ties}
        by_name |= {name: value for value, copies in ties.items() for name in copies}
        for selector in options.untie:
            matches = catalogue.select(selector, "--untie", catalogue.weights)
            if not (shared := {by_name[value.name] for value in matches if value.name in by_name}):
                raise UsageError(
                    f"--untie '{selector}' matches no weight that is read in several places. Leave it out."
                )
            chosen |= shared
    untie(model, {value: copies for value, copies in ties.items() if value in chosen})
    return model
