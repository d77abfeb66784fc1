"""`tinychess serve` in Chromium. It is one test, so that parallel workers start one server and one browser."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import chess
import chess.pgn
import pytest
from playwright.sync_api import expect, sync_playwright
from serve_support import ANNOTATED_PGN, MARKUP, PROMOTION_FEN, build_full_model

from tinychess.api.evaluate import evaluate
from tinychess.reports.pages import render_evaluation_page
from tinychess.serve.address import format_page_url
from tinychess.submission.model_files import write_model_files

TIMEOUT_MS = 30_000  # the first request to an endpoint may compile a kernel
BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture
def browser_path():
    path = os.environ.get("TINYCHESS_TEST_BROWSER") or next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH, and TINYCHESS_TEST_BROWSER does not name it")
    return path


@pytest.fixture
def entry(tmp_path):
    write_model_files(*build_full_model(), tmp_path / "entry")
    return tmp_path / "entry"


@pytest.fixture
def server(entry):
    command = [sys.executable, "-m", "tinychess", "serve", entry, "--port", "0", "--no-open"]
    restore_interrupt = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background shell job ignores it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore_interrupt) as process:
        yield process
        process.kill()


@pytest.fixture
def context(browser_path):
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser_path) as browser:
        yield browser.new_context(viewport={"width": 1100, "height": 700}, has_touch=True, reduced_motion="reduce")


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def get_square_center(page, board_id, square_name):
    box = page.locator(f"#{board_id} cg-board").bounding_box()
    square = chess.parse_square(square_name)
    if "orientation-black" in page.locator(f"#{board_id}").get_attribute("class"):
        square = 63 - square
    x_share = (chess.square_file(square) + 0.5) / 8
    y_share = (7.5 - chess.square_rank(square)) / 8
    return box["x"] + x_share * box["width"], box["y"] + y_share * box["height"]


def drag_piece(page, board_id, uci):
    page.mouse.move(*get_square_center(page, board_id, uci[:2]))
    page.mouse.down()
    page.mouse.move(*get_square_center(page, board_id, uci[2:]), steps=2)
    page.mouse.up()


def tap_squares(page, board_id, uci):
    for square_name in (uci[:2], uci[2:]):
        page.touchscreen.tap(*get_square_center(page, board_id, square_name))


def type_move(page, text):
    page.get_by_label("Your move").fill(text)
    page.keyboard.press("Enter")


def import_text(page, text):
    page.locator("#open-import").click()
    page.locator("#import-text").fill(text)
    page.keyboard.press("Control+Enter")


def wait_for_moves(page, ply_count):
    """Return the moves of the Play view in SAN, once there are `ply_count`."""
    cells = page.locator("#play-moves li > :not(:first-child)", has_not_text="…")
    expect(cells).to_have_count(ply_count)
    return cells.all_text_contents()


def assert_no_horizontal_overflow(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def check_play(page):
    expect(page.locator("#play-status")).to_have_text("Your move.")
    drag_piece(page, "play-board", "e2e4")
    assert wait_for_moves(page, 2)[0] == "e4"
    type_move(page, "Ke5")
    expect(page.locator("#message")).to_contain_text("'Ke5' is not a legal move")
    page.get_by_label("Level").select_option("rating-1300")
    type_move(page, "nf3")
    moves = wait_for_moves(page, 4)
    page.reload()
    assert wait_for_moves(page, 4) == moves
    expect(page.get_by_label("Level")).to_have_value("rating-1300")
    click_button(page, "Take back")
    assert wait_for_moves(page, 2) == moves[:2]
    click_button(page, "Resign")
    with page.expect_download() as download:
        click_button(page, "Download PGN")
    with download.value.path().open() as file:
        game = chess.pgn.read_game(file)
    assert ([node.san() for node in game.mainline()], game.headers["Result"]) == (moves[:2], "0-1")
    click_button(page, "New game")
    click_button(page, "Black")
    wait_for_moves(page, 1)
    drag_piece(page, "play-board", "g8f6")
    assert wait_for_moves(page, 3)[1] == "Nf6"


def check_analysis(page):
    page.get_by_role("link", name="Analyse").click()
    import_text(page, ANNOTATED_PGN)
    expect(page.locator("#game-title")).to_have_text(f"{MARKUP} vs Müller")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#comment")).to_have_text("<script>alert(2)</script>")
    assert page.locator("main img, main script, #game-details b").count() == 0
    expect(page.locator("#played-move")).to_contain_text("Played next: e5")
    expect(page.locator("#analysis-board .cg-shapes line").first).to_be_attached()
    expect(page.locator("#rating-table td")).to_have_count(4 * 6)

    import_text(page, "1. e4 e4")
    expect(page.locator("#import-error")).to_contain_text("e4")
    expect(page.locator("#import-text")).to_have_value("1. e4 e4")
    page.keyboard.press("Escape")
    drag_piece(page, "analysis-board", "c7c5")
    click_button(page, "Back to the game")
    page.reload()
    expect(page.locator("#analysis-moves button")).to_have_text(["f3", "e5", "g4", "Qh4#"])
    page.keyboard.press("End")
    expect(page.get_by_role("meter")).to_have_attribute("aria-valuenow", "0")
    page.wait_for_function("() => document.querySelector('#value-curve polygon').points.length === 5 + 2")


def check_promotion_on_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    import_text(page, PROMOTION_FEN)
    expect(page.locator("#fen")).to_have_value(PROMOTION_FEN)
    assert_no_horizontal_overflow(page)
    click_button(page, "Play from here")
    click_button(page, "White")
    expect(page.locator("#play-board piece:not(.ghost)")).to_have_count(4)
    tap_squares(page, "play-board", "a7a8")
    expect(page.get_by_role("button", name="Queen")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert wait_for_moves(page, 2)[0] == "a8=R"
    assert_no_horizontal_overflow(page)


def check_report_link(page, report_path, mistakes):
    page.goto(report_path.as_uri())
    with page.context.expect_page() as new_page:
        page.get_by_role("link", name="Look inside").first.click()
    tab = new_page.value
    mistake = next(mistake for mistake in mistakes if mistake.attempt == 1)
    board = chess.Board()
    for move in mistake.game.split():
        board.push_uci(move)
    expect(tab.locator("#fen")).to_have_value(board.fen())
    expect(tab.locator("#mistake h2")).to_have_text(f"Mistake: {mistake.move}{mistake.mistake_class}")
    expect(tab.locator("#first-try")).to_contain_text(f"{mistake.move}, which is illegal")
    expect(tab.locator("#illegal-moves .row")).to_have_count(5)
    expect(tab.locator("#believed-board square.mismatch").first).to_be_visible()
    tab.close()


def check_server_stop(page, url, server):
    page.goto(url)
    moves = wait_for_moves(page, 2)
    server.send_signal(signal.SIGINT)
    assert server.wait(TIMEOUT_MS / 1000) == 0
    type_move(page, "Rb8")
    expect(page.locator("#message")).to_contain_text("The server does not respond")
    assert wait_for_moves(page, 2) == moves


def test_page_plays_analyses_and_opens_a_reported_mistake(context, entry, server, tmp_path):
    ranking = evaluate([entry], suites=["diverse"], positions=2)
    url = server.stdout.readline().strip()
    assert url.startswith("http://127.0.0.1:")
    report_path = tmp_path / "report.html"
    report_path.write_text(render_evaluation_page(ranking).replace(format_page_url(), url), "utf-8")
    requested_urls = []
    problems = []
    context.on("request", lambda request: requested_urls.append(request.url))
    context.on("weberror", lambda error: problems.append(str(error.error)))
    context.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))

    page = context.new_page()
    page.goto(url)
    check_play(page)
    check_analysis(page)
    check_promotion_on_phone(page)
    check_report_link(page, report_path, ranking.scored[0].scores["diverse"].mistakes)
    check_server_stop(page, url, server)

    assert problems == []
    assert [each for each in requested_urls if not each.startswith((url, "data:", "blob:", "file:"))] == []
