import numpy as np
from PIL import Image

from efficientdet.common import html
from tests.browser import open_in_browser
from tests.evaluation.coco_files import detections, ground_truth, write_json
from tests.support import cli

NAMES = ["<script>alert(1)</script>", '"><img src=x>', "$\\frac{$ &amp;", "白细胞", "خلية", *map(str, range(75))]


def test_names_stay_text_and_the_page_fetches_nothing(tmp_path):
    boxes = [[100 * (n % 9), 100 * (n // 9), 60, 60] for n in range(80)]
    annotations = ground_truth([(1, n + 1, box) for n, box in enumerate(boxes)], NAMES)
    annotations["images"][0]["file_name"] = "a&amp;b.png"
    write_json(tmp_path / "set/annotations/instances_val.json", annotations)
    (tmp_path / "set/val").mkdir()
    Image.fromarray(np.zeros((1000, 1000, 3), np.uint8)).save(tmp_path / "set/val/a&amp;b.png")
    entries = detections((1, {0: 2, 1: 1}.get(n, n + 1), box, 0.9) for n, box in enumerate(boxes))
    results = write_json(tmp_path / "results.json", entries)
    outcome = cli("eval", "--data", tmp_path / "set", "--results", results, "--output", tmp_path / "out")
    assert outcome.returncode == 0, outcome.stderr

    visit = open_in_browser(tmp_path / "out/report.html")
    assert all(name in visit.text for name in [*NAMES, "a&amp;b.png"])
    assert f"“{NAMES[0]}” is predicted as “{NAMES[1]}”" in visit.text
    assert "script" not in visit.tags
    assert all(address.startswith("data:") for address in visit.addresses)
    assert any(address.startswith("data:image/jpeg") for address in visit.addresses), "the worst image is drawn"
    assert (visit.requests, visit.console) == (["/report.html"], [])


def test_the_browser_would_refuse_and_report_unescaped_markup(tmp_path):
    unescaped = html.Html('<img src="x.png"><script>document.title = "ra" + "n"</script>')
    html.write_page(tmp_path / "page.html", "Title", unescaped)
    visit = open_in_browser(tmp_path / "page.html")
    assert "script" in visit.tags and visit.console
    assert visit.requests == ["/page.html"] and "Title" in visit.text and "ran" not in visit.text.split()
