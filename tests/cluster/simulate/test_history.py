"""Histories small enough that each wait can be worked out by hand."""

import json
from pathlib import Path

import pytest

from cluster.lab.sandbox import objects as o
from cluster.simulate.history import jobs
from cluster.simulate.history.jobs import Job
from tests.support.simulate import run, running, stream
from workers.config.errors import InputError

GPU = "nvidia.com/gpu"
HEADER = "submit_s,duration_s,gpus,team"
EXAMPLE = Path(__file__).parents[3] / "examples" / "history"


def nodes(count, gpus=8, prefix="n", **fields):
    return [o.node(f"{prefix}{i}", 64, resources={GPU: gpus}, **fields) for i in range(count)]


def queue(name, deserved, **spec):
    return {
        "apiVersion": "scheduling.volcano.sh/v1beta1",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": {"deserved": {GPU: deserved}, **spec},
    }


def movable(team):
    return {
        "kind": "Namespace",
        "metadata": {"name": team, "annotations": {"berth/movable": "true"}},
    }


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def play(objects, rows, *args, more=""):
        Path("jobs.csv").write_text("\n".join([HEADER + more, *rows.split()]))
        result = run("-", "--jobs", "jobs.csv", "--json", *args, input=stream(objects))
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return play


def waits(answer):
    return [job["wait_s"] for job in answer["jobs"]]


def test_jobs_take_turns_and_are_reported_in_the_order_of_the_file(play):
    answer = play(nodes(1), "1010,50,8,b 1000,100,4,a 1400,100,2,a")
    first = {"line": 2, "team": "b", "gpus": 8, "wait_s": 90, "evictions": 0, "moves": 0}
    assert answer["jobs"][0] == first
    assert waits(answer) == [90, 0, 0]
    assert answer["by_team"]["b"]["mean_wait_s"] == answer["by_size"]["5 to 8 GPUs"]["p99_wait_s"]
    # 1,000 GPU-seconds are used in 500 s, and 4 GPUs are idle while b waits.
    assert answer["gpus"] == {"total": 8, "mean_idle": 6, "mean_idle_while_jobs_wait": 4}


@pytest.mark.parametrize(("args", "lost"), [((), 2500 + 60), (("--checkpoint", 1000), 500 + 60)])
def test_a_reclaimed_job_loses_its_work_since_the_last_checkpoint(play, args, lost):
    world = [*nodes(2), queue("a", 8), queue("b", 8)]
    answer = play(world, "0,20000,8,a 100,5000,8,a 2600,300,8,b", *args)
    assert waits(answer) == [0, 300 + lost, 0]
    assert [job["evictions"] for job in answer["jobs"]] == [0, 1, 0]
    assert answer["evictions_by_cause"] == {"reclaim": 1}
    assert answer["all"]["lost_gpu_hours"] == pytest.approx(8 * lost / 3600, abs=0.001)


def test_a_borrower_has_its_minimum_run_though_nothing_else_happens(play):
    world = [*nodes(2), queue("a", 8), queue("b", 8)]
    assert waits(play(world, "0,20000,8,a 100,5000,8,a 200,300,8,b"))[2] == 500


def test_a_gang_is_preempted_whole_and_counts_one_eviction(play):
    answer = play(nodes(2), "0,1000,16,a,0 100,50,1,a,5", more=",priority")
    assert waits(answer) == [100 + 50 + 60, 0]
    assert answer["evictions_by_cause"] == {"preemption": 1}


@pytest.mark.parametrize(("opt_in", "expected"), [([movable("a")], 640 - 100), ([], 9000 - 100)])
def test_jobs_are_moved_only_if_their_team_opts_in(play, opt_in, expected):
    # The first two share a node. Once the short one ends, each node runs one job of 4 GPUs.
    # Moves are sought every minute from 400 s on, and those jobs may move from 600 s on.
    rows = "0,9000,4,a 0,50,4,a 0,9000,4,a 100,10,8,a"
    answer = play([*nodes(2), queue("a", 16), *opt_in], rows)
    assert waits(answer)[3] == expected
    assert (answer["all"]["moves"], answer["all"]["evictions"]) == (len(opt_in), 0)


def test_a_job_with_a_limit_backfills_kept_room(play):
    rows = "0,1000,4,a,1000 10,100,8,a, 400,100,4,a, 410,100,4,a,200"
    assert waits(play([*nodes(1), queue("a", 8)], rows, more=",limit_s")) == [0, 990, 700, 0]


def test_a_job_of_one_gpu_leaves_the_turn_at_keeping_room_to_a_larger_one(play):
    rows = "0,500,4,a 0,1000,4,a 10,5000,1,a 20,10,8,a"
    assert waits(play([*nodes(1), queue("a", 8)], rows))[2:] == [1000, 980]


def test_room_is_kept_where_the_jobs_are_young_though_they_are_more(play):
    rows = "0,99000,8,a 5000,500,4,a 5000,700,4,a 5010,10,8,a 5400,9000,4,a"
    assert waits(play([*nodes(2), queue("a", 16)], rows))[3] == 5700 - 5010


@pytest.mark.parametrize(
    ("world", "row"),
    [
        (nodes(2), "0,10,12,a,"),
        (nodes(1) + nodes(2, 4, "small"), "0,10,16,a,"),
        (nodes(2), "0,10,2,a,100"),
        (nodes(1, taints=[o.taint(GPU)]), "0,10,1,a,"),
        (nodes(1), "0,10,0,a,500m"),
    ],
)
def test_a_job_is_cut_into_pods_that_the_nodes_take(play, world, row):
    assert waits(play(world, row, more=",cpu")) == [0]


def test_jobs_that_can_never_start_say_why_and_hold_up_nobody(play):
    world = [*nodes(2), queue("a", 4, capability={GPU: 4})]
    answer = play(world, "0,10,8,a 0,10,32,b 5,10,4,a")
    assert waits(answer) == [None, None, 0]
    assert "capability of 4" in answer["jobs"][0]["message"]
    assert "could not hold it" in answer["jobs"][1]["message"]
    assert (answer["all"]["unfinished"], answer["all"]["mean_wait_s"]) == (2, 0)


def test_the_pods_in_the_files_keep_their_room_and_nodes_can_be_added(play):
    world = [*nodes(1), running("service", "n0", resources={GPU: 4})]
    assert waits(play(world, "0,10,4,a 0,10,4,a")) == [0, 10]
    assert waits(play(world, "0,10,4,a 0,10,4,a", "--add-nodes", "n0=1")) == [0, 0]


def test_the_example_is_summarised_and_plotted(tmp_path):
    source, page = tmp_path / "<b>.csv", tmp_path / "report.html"
    source.write_bytes((EXAMPLE / "jobs.csv").read_bytes())
    result = run(EXAMPLE / "cluster.yaml", "--jobs", source, "--report", page)
    assert "48 jobs of 3 teams on 32 GPUs" in result.stdout
    assert "never finished" not in result.stdout
    assert page.read_text().count("<svg") == 4
    assert "&lt;b&gt;.csv" in page.read_text()


@pytest.mark.parametrize("name", ["jobs.csv", "manifests/cluster.yaml", "config.yaml", "link"])
def test_the_report_overwrites_no_input(tmp_path, name):
    source, folder, config = (tmp_path / each for each in ("jobs.csv", "manifests", "config.yaml"))
    folder.mkdir()
    source.write_bytes((EXAMPLE / "jobs.csv").read_bytes())
    (folder / "cluster.yaml").write_bytes((EXAMPLE / "cluster.yaml").read_bytes())
    header = "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration"
    config.write_text(header)
    (tmp_path / "link").symlink_to(folder / "cluster.yaml")
    before = (page := tmp_path / name).read_bytes()
    result = run(folder, "--jobs", source, "--config", config, "--report", page)
    assert (result.exit_code, page.read_bytes()) == (2, before)
    assert "would overwrite" in result.stderr


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "jobs.csv").write_bytes(text.encode(encoding))
    return [job._replace(line=0) for job in jobs.read(tmp_path / "jobs.csv", lambda note: None)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER},memory\n1200,0.5,2,a,1.5Gi",
        f'{HEADER},memory\r\n"1,200",0.5,2.0, a ,1.5 Gi,,\r\n,,,\r\n',
        "sep=;\nJobs of May\n\nTeam;GPUs;Submit (s);Duration s;Memory;By\nA;2;1.200;0,5;1,5Gi;x;",
        "submit_s\tduration_s\tgpus\tteam\tmemory\r1.2E+03\t.5\t2\ta\t1536Mi",
    ],
)
def test_files_are_read_as_spreadsheets_save_them(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == [Job(0, 1200, 0.5, 2, "a", memory=3 * 2**29)]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{HEADER}\n0,1,1,a\n\n0,soon,1,a", ':4: duration_s: "soon" is not a number'),
        (f"{HEADER}\n0,nan,1,a", ':2: duration_s: "nan" is not a number'),
        (f"{HEADER}\n0,-1,1,a", ':2: duration_s: "-1" must be from 0 to'),
        (f"{HEADER}\n0,1,0.5,a", ':2: gpus: "0.5" is not a whole number'),
        (f"{HEADER}\n0,1,1", ":2: team is empty"),
        (f"{HEADER}\n0,1,1,Team A", ':2: team: "Team A" is no namespace'),
        (f"{HEADER}\n1,200,1,1,a", ":2: 5 values for 4 columns"),
        (f"{HEADER},memory\n0,1,1,a,64", ':2: memory: "64" is under a mebibyte'),
        (f"{HEADER},memory\n0,1,1,a,64GB", ':2: memory: "64GB" is not a quantity'),
        (f"{HEADER},gpus\n0,1,1,a,2", ":1: there are two columns gpus"),
        ("submit_s;duration_s;gpus;team\n0;1.200;1;a", ':2: duration_s: "1.200" could be 1.200 or'),
        ("submit_s,gpus,team\n0,1,a", ":1: the header lacks duration_s"),
        (HEADER, "there are no jobs"),
        ("", "no header names the columns"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, text, problem):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, text)
    assert problem in str(refusal.value)


def test_an_open_quotation_mark_does_not_swallow_the_later_jobs(tmp_path):
    assert len(read(tmp_path, f'{HEADER},name\n0,1,1,a,"two\nlines"\n1,1,1,a,"last"')) == 2
    with pytest.raises(InputError, match=":2: a quotation mark is never closed"):
        read(tmp_path, f'{HEADER},name\n0,1,1,a,"big run\n1,1,1,a,x\n2,1,1,b,y\n')
