"""The Runs page's state, without a browser."""

import io

import actlab
from actlab import Experiment
from actlab.report import export
from actlab.store import home
from actlab.studies.train import Session
from ui.common.tab import Tab
from ui.runs.library import Library, keep

SMALL = Experiment(dataset="wine", depth=2, width=8, steps=80, lr=0.01)


def test_runs_are_searched_sorted_and_told_apart():
    for change in ({}, {"seed": 0}, {"normalize": False, "optimizer": "sgd"}):
        keep(actlab.train(SMALL.replace(**change), frames=3))
    library = Library(Tab(None))
    library.sort_by("Score")
    entries, _ = library.search("")
    assert [entry.differs for entry in entries] == ["", "", "standardise off, optimizer sgd"]
    library.toggle_selected(entries[0].id)
    library.toggle_selected(entries[2].id)
    assert library.search("UNSCALED sgd")[0] == entries[2:]
    assert library.selected_ids == [entries[2].id]  # what is out of sight cannot be deleted


def test_a_long_list_is_read_a_part_at_a_time(monkeypatch):
    keep(actlab.train(SMALL, frames=2))
    monkeypatch.setattr("ui.runs.library.READING_SECONDS", 0)
    assert Library(Tab(None)).search("") == ([], 1)


def test_keeping_a_run_again_updates_its_copy():
    with Session([SMALL], [home.new_folder("lab")]) as session:
        session.advance()
        live = actlab.load(session.runs[0].folder)
        first, early = keep(live), export.as_zip(live)
        actlab.load(first).rename("Mine")
        for _ in session:
            pass
    assert keep(live) == keep(actlab.load(io.BytesIO(early))) == first
    assert home.folders() == [first]
    kept = actlab.load(first)
    assert (kept.name, kept.status, kept.weights_step) == ("Mine", "finished", 80)


def test_the_list_follows_a_writer_and_does_not_delete_its_run():
    library, folder = Library(Tab(None)), home.new_folder()
    with Session([SMALL], [folder]) as session:
        session.advance()
        assert library.search("")[0][0].steps == 0
        session.advance()
        library.delete([folder.name])
        assert library.search("")[0][0].cells[4:6] == ["1", "running"]
        session.runs[0]._writer.close()  # as when it is killed: no file changes
        assert library.search("")[0][0].cells[4:6] == ["1", "stopped early"]
    library.delete([folder.name, ".."])
    assert "may have been deleted" in str(library.open([folder.name])[folder.name])


def test_a_copy_of_a_live_run_ends_at_its_weights():
    with Session([SMALL], [folder := home.new_folder()]) as session:
        session.advance()
        session.advance()
        session.flush(weights=True)
        for _ in range(3):
            session.training.advance()
            session.flush(weights=False)
        copy = actlab.load(io.BytesIO(export.as_zip(actlab.load(folder))))
    assert copy.history.step.iloc[-1] == copy.weights_step == 1
    one_step = actlab.train(SMALL.replace(steps=1)).weights
    assert all((copy.weights[name] == weight).all() for name, weight in one_step.items())
