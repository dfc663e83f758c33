"""The arguments of a fit whose mesh spans processes, each of which has given its own rows."""

import numbers

from jaxboost.boosting.evaluation import naming_set
from jaxboost.config import Params
from jaxboost.data.dataset import Data
from jaxboost.data.pooling import Pooled, unite_schemas
from jaxboost.model.model import Model
from jaxboost.processes import require_same

_OWN_CHOICE = ("verbose", "n_jobs")


def pool_sets(data: Data, evals: dict[str, Data], params: Params) -> tuple[Data, dict[str, Data]]:
    mesh, earlier = params.mesh, params.init_model
    plain = {
        name: value
        for name, value in vars(params).items()
        if isinstance(value, numbers.Number | str) or getattr(value, "shape", None) == ()
    }
    facts = {name: str(value) for name, value in plain.items() if name not in _OWN_CHOICE}
    require_same(mesh, facts | {"the names of evals": list(evals), "init_model": repr(earlier)})
    schema = earlier.spec.schema if isinstance(earlier, Model) else unite_schemas(data, mesh)
    data, pooled = Pooled(data, schema, mesh), {}
    for name, rows in evals.items():
        with naming_set(name):
            pooled[name] = Pooled(rows, schema, mesh)
    return data, pooled
