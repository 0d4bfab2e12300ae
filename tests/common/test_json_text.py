import json

from efficientdet.common.json_text import format_json


def test_it_reads_back_and_keeps_each_row_of_numbers_on_one_line():
    document = {'a"\n猫': [[1, 2.5], [], {}], "texts": ("x", None, {"y": True}), "mixed": [1, {"z": [None]}]}
    text = format_json(document)
    assert json.loads(text) == json.loads(json.dumps(document))
    assert "    [1, 2.5]," in text.splitlines() and '    "x",' in text.splitlines()
