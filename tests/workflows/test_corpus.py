import random
from pathlib import Path

from tests.helpers import build_task, read_part_files, write_file
from workflows.corpus import CleanCorpus


def test_blocked_and_duplicate_documents_are_removed():
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(5000)}" for _ in range(300)) for _ in range(60)]
    for number, text in enumerate(texts):
        write_file(f"in/a{number:02}.txt", text)
    write_file("in/duplicate.txt", texts[0].upper().replace(" ", "\n"))
    write_file("in/near_duplicate.txt", texts[1] + " and a footer")
    write_file("in/spam.txt", "this is Spam")
    task = build_task(CleanCorpus("in", write_file("blocked", "spam\n"), shard_size="20kB"))
    train, test = ([Path(row["path"]).stem for row in target.read()] for target in task.output().values())
    assert sorted(train + test) == [f"a{number:02}" for number in range(60)] and 0 < len(test) < 15
    assert task.counters()["documents"] == {"allowed": 62, "blocked": 1}
    assert 4 <= len(read_part_files("output/corpus/train")) <= 6
