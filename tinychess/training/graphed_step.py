"""The default step on CUDA: padded batches, graphs that are verified before use, and the fallbacks if they fail."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from tinychess.models.objective import Batch, LossFunction, Objective
from tinychess.training.fallbacks import describe_error, log_fallback
from tinychess.training.graph_check import StepResult, verify_graph
from tinychess.training.graphs import StepGraphs
from tinychess.training.loss_scaler import LossScaler
from tinychess.training.memory import is_out_of_memory
from tinychess.training.shapes import ShapePlan


class GraphedStep:
    """`list_sample_steps` returns the parts of some steps, from which it plans the shapes and verifies the graph."""

    def __init__(
        self,
        graphs: StepGraphs,
        objective: Objective[Batch],
        scaler: LossScaler | None,
        compute_gradients: Callable[[LossFunction, Batch], StepResult],
        list_sample_steps: Callable[[], list[list[Batch]]],
    ) -> None:
        self.graphs = graphs
        self.compiled_forward: LossFunction | None = None
        self._objective = objective
        self._scaler = scaler
        self._compute_gradients = compute_gradients
        self._list_sample_steps = list_sample_steps
        self._shapes: ShapePlan | None = None  # set once the graph is verified

    def release_graphs(self) -> None:
        self._shapes = None
        self.graphs.release_graphs()

    def _add_gradients(self, shapes: ShapePlan, batch: Batch) -> None:
        # An overflow shape is too rare to repay its compilation.
        forward = self.compiled_forward
        if forward is None or not shapes.has_common_shape(batch):
            forward = self._objective
        self.graphs.add_gradients(shapes.pad_batch(batch), partial(self._compute_gradients, forward))

    def _verify_first_batch(self) -> ShapePlan:
        """Capture the graph on the second step's batch, so that a value that it freezes is wrong for the first's."""
        objective = self._objective
        assert objective.batch_layout is not None
        sample_steps = self._list_sample_steps()
        shapes = ShapePlan(objective.batch_layout, sample_steps)
        first_batch = sample_steps[0][0]

        def replay_graph() -> StepResult:
            self._add_gradients(shapes, sample_steps[1][0])
            self.graphs.clear_gradients()
            self._add_gradients(shapes, first_batch)
            return self.graphs.gradients, self.graphs.sums

        objective.train(not objective.uses_dropout)  # two passes would draw different masks
        try:
            compute_eagerly = partial(self._compute_gradients, objective, first_batch)
            verify_graph(objective, self._scaler, compute_eagerly, replay_graph)
        finally:
            objective.train()
        if objective.uses_dropout:
            self.graphs.release_graphs()
            replay_graph()
        self.graphs.clear_gradients()
        return shapes

    def accumulate_gradients(self, batches: Sequence[Batch]) -> Tensor | None:
        """Add to `graphs.gradients`, and return the loss sums. After a failure, try again without torch.compile.

        Return None if that fails too: the caller must then train eagerly. An out-of-memory error is raised.
        """
        failure = None
        while True:
            try:
                self._shapes = self._shapes or self._verify_first_batch()
                for batch in batches:
                    self._add_gradients(self._shapes, batch)
                break
            except Exception as error:  # a compiler can raise an exception of any type
                if is_out_of_memory(error):
                    raise
                failure = describe_error(error)
            self.release_graphs()
            if self.compiled_forward is None:
                log_fallback("CUDA graphs", failure)
                return None
            self.compiled_forward = None
        if failure:
            log_fallback("torch.compile", failure)
        return self.graphs.sums
