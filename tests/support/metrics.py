"""Reading /metrics as Prometheus would."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.nodes import eventually


async def scrape(node):
    """Each value by its series, as in `relay_state{state=live}`, with labels in sorted order."""
    response = await node.get("/metrics")
    assert response.status_code == 200, response.text
    values = {}
    for family in text_string_to_metric_families(response.text):
        for sample in family.samples:
            labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
            values[sample.name + (labels and f"{{{labels}}}")] = sample.value
    return values


async def until_metrics(node, expected):
    async def measured():
        values = await scrape(node)
        assert {series: values.get(series) for series in expected} == expected
        return values

    return await eventually(measured)
