"""The links from `eval`'s report to the page of `tinychess serve`."""

import shlex
from dataclasses import replace
from urllib.parse import parse_qs

from html_support import ParsedPage
from serve_support import build_plain_model

from tinychess.api.evaluate import evaluate
from tinychess.evaluation.ranking import Ranking
from tinychess.reports.pages import render_evaluation_page
from tinychess.serve.importing import import_games
from tinychess.submission.model_files import write_model_files


def test_each_illegal_first_try_has_a_link_that_the_page_imports(tmp_path):
    write_model_files(*build_plain_model("uci"), tmp_path)
    (result,) = evaluate([tmp_path], suites=["diverse"], positions=20).scored
    name = "-runs/it's $(a) <b>"
    page = ParsedPage(render_evaluation_page(Ranking([replace(result, model=name)], ["diverse"])))
    assert f"tinychess serve {shlex.quote('./' + name)}" in page.text

    queries = [parse_qs(url.partition("#inside?")[2]) for url in page.references if not url.startswith("#")]
    games = [import_games(query["text"][0].encode(), lambda board: None).games[0] for query in queries]
    expected = {(each.game, each.move) for each in result.scores["diverse"].mistakes if each.attempt == 1}
    assert len(expected) > 12  # more than have a diagram
    assert {(" ".join(game.line.moves), game.mistake.move) for game in games} == expected
    assert {game.mistake.model for game in games} == {name}
