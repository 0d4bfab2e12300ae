"""What TensorBoard's own backend gives its HParams tab."""

from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups


def hparams_tab(logdir):
    """The type of each hyperparameter, and each row's cells."""
    events = plugin_event_multiplexer.EventMultiplexer()
    for folder in logdir.rglob("tensorboard"):
        events.AddRun(str(folder), str(folder.relative_to(logdir)))
    events.Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(logdir))
    asking = context.RequestContext(), backend_context.Context(base_plugin.TBContext(data_provider=provider)), ""
    columns = get_experiment.Handler(*asking, api_pb2.GetExperimentRequest()).run().hparam_infos
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=99)
    rows = {
        group.name: {key: getattr(value, value.WhichOneof("kind")) for key, value in group.hparams.items()}
        | {metric.name.tag: metric.value for metric in group.metric_values}
        for group in list_session_groups.Handler(*asking, request).run().session_groups
    }
    return {column.name: api_pb2.DataType.Name(column.type) for column in columns}, rows
