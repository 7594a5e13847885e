"""LangChain's own tests of a vector store, and what they leave out."""

import subprocess
import sys
from datetime import date

import numpy as np
import pytest

import engine
from engine import InvalidInputError

standard = pytest.importorskip("langchain_tests.integration_tests.vectorstores")

from langchain_core.embeddings import DeterministicFakeEmbedding  # noqa: E402
from langchain_core.vectorstores import InMemoryVectorStore  # noqa: E402

from engine.langchain import NearpageVectorStore  # noqa: E402

EMBEDDING = DeterministicFakeEmbedding(size=6)
METADATA = {
    "int": {"v": 1, "by": {"name": "Ann", "age": 30}},
    "float": {"v": 1.0, "V": 2.5, "a/b~.'$": "odd"},
    "text": {"v": "1", "by": "Ann", "id": 3, "key": None, "text": "", "metadata": {}},
    "true": {"v": True, "day": "2020-05-01"},
    "null": {"v": None, "day": "2021-01-01", "by": {"name": "Bo", "age": 41.5}},
    "list": {"v": [1, "é", {"x": None}], "tiny": 5e-324, "nul": "a\0b"},
    "big": {"v": 2**60 + 1, "bigger": 10**30},
    "none": {},
}


class TestStandard(standard.VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, tmp_path):
        store = NearpageVectorStore(tmp_path / "documents.idx", self.get_embeddings())
        yield store
        store.close()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    store = NearpageVectorStore(tmp_path_factory.mktemp("mixed") / "new" / "x.idx", EMBEDDING)
    for name, metadata in METADATA.items():
        store.add_texts([name], [metadata], ids=[name])
    return store


def test_metadata_comes_back_unchanged(mixed):
    documents = NearpageVectorStore(mixed.path, EMBEDDING, writable=False).get_by_ids(["absent", *METADATA])
    assert repr({each.id: each.metadata for each in documents}) == repr(METADATA)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"v": 1}, "int float"),
        ({"v": "1"}, "text"),
        ({"v": True}, "true"),
        ({"v": None}, "null none"),
        ({"v": [1, "é", {"x": None}]}, "list"),
        ({"v": 2**60 + 1}, "big"),
        ({"v": 2**60}, ""),
        ({"v": {"$gt": 2**60}}, "big"),
        ({"v": {"$gte": 1, "$lt": 1.5}}, "int float"),
        ({"v": {"$in": ["1", True, 7]}}, "text true"),
        ({"v": {"$in": []}}, ""),
        ({"v": {"$nin": [1, None]}}, "text true list big"),
        ({"v": {"$exists": False}}, "none"),
        ({"day": {"$ne": "2020-05-01", "$exists": True}}, "null"),
        ({"day": {"$lte": "2020-12"}}, "true"),
        ({"by": {"name": "Ann"}}, "int"),
        ({"$or": [{"by": {"age": {"$gt": 41}}}, {"V": 2.5}], "$not": {"v": 1}}, "null"),
        ({"a/b~.'$": "odd"}, "float"),
        ({"v": "' or true --"}, ""),
        ({"metadata": {}}, "text"),
        ({}, " ".join(METADATA)),
        ("metadata->>'$.by.name' = 'Bo' or text like 'bi%'", "null big"),
    ],
    ids=str,
)
def test_filters(mixed, given, expected):
    assert {each.id for each in mixed.similarity_search("a", 99, filter=given)} == set(expected.split())


@pytest.mark.parametrize("bad", [{"v": {"$near": 1}}, {"$gt": 1}, {"v": {"$in": 1}}, {"v": {"$lt": []}}, len])
def test_a_bad_filter_is_refused(mixed, bad):
    with pytest.raises(InvalidInputError, match="filter"):
        mixed.similarity_search("a", filter=bad)


def test_scores_and_marginal_relevance_are_those_of_langchains_own_store(tmp_path):
    texts = [f"text {number}" for number in range(60)]
    ours = NearpageVectorStore.from_texts(texts, EMBEDDING, ids=texts, path=tmp_path / "x.idx")
    theirs = InMemoryVectorStore.from_texts(texts, EMBEDDING, ids=texts)
    documents, similarities = zip(*theirs.similarity_search_with_score("query", 5), strict=True)
    for scored, expected in (
        (ours.similarity_search_with_score("query", 5), 1 - np.array(similarities)),
        (ours.similarity_search_with_relevance_scores("query", 5), similarities),
    ):
        assert tuple(each for each, _ in scored) == documents
        assert [score for _, score in scored] == pytest.approx(expected, abs=1e-6)
    for weight in (0, 0.3, 1):
        options = {"search_type": "mmr", "search_kwargs": {"k": 6, "fetch_k": 25, "lambda_mult": weight}}
        assert ours.as_retriever(**options).invoke("query") == theirs.as_retriever(**options).invoke("query")


def test_stores_on_one_path_see_each_others_changes(tmp_path):
    first, second = (NearpageVectorStore(tmp_path / "x.idx", EMBEDDING) for _ in range(2))
    first.add_texts(["old", "new", "other"], [{"n": 1}, {"n": np.int64(2)}, {"n": 3}], ids=["a", "a", "b"])
    assert [(each.page_content, each.metadata) for each in second.get_by_ids(["a"])] == [("new", {"n": 2})]
    with pytest.raises(InvalidInputError, match=r"document 1 is not JSON.*date"):
        second.add_texts(["c", "d"], [{}, {"day": date(2020, 1, 1)}])
    with pytest.raises(InvalidInputError, match="every document"):
        second.delete()
    second.delete(filter="metadata->>'n' = $n", params={"n": "3"})
    assert [each.id for each in first.max_marginal_relevance_search("a")] == ["a"]
    with pytest.raises(InvalidInputError, match="has metric='cosine'"):
        NearpageVectorStore(first.path, EMBEDDING, metric="euclidean")


def test_ids_and_metadata_may_be_arrays(tmp_path):
    store = NearpageVectorStore(tmp_path / "notes.idx", DeterministicFakeEmbedding(size=4))
    assert store.add_texts(["a", "b"], np.array([{"n": 1}, {}]), ids=np.array(["x", "y"])) == ["x", "y"]
    assert [each.metadata for each in store.get_by_ids(["x", "y"])] == [{"n": 1}, {}]
    with pytest.raises(InvalidInputError, match="ids must be a list"):
        store.add_texts(["a", "b"], ids="xy")
    store.close()


def test_an_unknown_option_is_refused_before_any_text_is_embedded(tmp_path):
    with pytest.raises(InvalidInputError, match="persist_directory"):
        NearpageVectorStore(tmp_path / "a.idx", EMBEDDING, persist_directory="db")


def test_an_index_of_other_rows_is_refused(build):
    with pytest.raises(InvalidInputError, match="holds no documents"):
        NearpageVectorStore(build([[1.0]]).path, EMBEDDING)


def test_the_engine_does_without_langchain():
    script = (
        "import sys; sys.modules['langchain_core'] = None\n"
        "import engine; engine.create\n"
        "try: engine.langchain\n"
        "except engine.MissingExtraError as error: print(error)"
    )
    root = engine.__path__[0] + "/.."
    assert ".[langchain]" in subprocess.check_output([sys.executable, "-c", script], text=True, cwd=root)
