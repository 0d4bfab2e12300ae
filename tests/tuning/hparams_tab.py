"""Reading the HParams tab through TensorBoard's own backend."""

from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups


def hparams_tab(logdir):
    """Return the type of each hyperparameter in `logdir`, and the cells of each row."""
    events = plugin_event_multiplexer.EventMultiplexer()
    for folder in logdir.rglob("tensorboard"):
        events.AddRun(str(folder), str(folder.relative_to(logdir)))
    events.Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(logdir))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    handler_args = (context.RequestContext(), backend, "")
    columns = get_experiment.Handler(*handler_args, api_pb2.GetExperimentRequest()).run().hparam_infos
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=99)
    rows = {
        group.name: {key: getattr(value, value.WhichOneof("kind")) for key, value in group.hparams.items()}
        | {metric.name.tag: metric.value for metric in group.metric_values}
        for group in list_session_groups.Handler(*handler_args, request).run().session_groups
    }
    return {column.name: api_pb2.DataType.Name(column.type) for column in columns}, rows
