"""LangChain's VectorStore over one index. A document is a row: its id is the key, beside two attributes."""

import inspect
import json
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore

from engine import building, opening
from engine.arguments import one_of, whole_number
from engine.catalog.folder import is_index
from engine.errors import InvalidInputError, ReadOnlyIndexError
from engine.formats.labels import as_keys
from engine.formats.values import stored_type
from engine.index import Index
from engine.langchain.filters import as_json, condition
from engine.settings import METRICS

_ATTRIBUTES = ("text", "metadata")


class NearpageVectorStore(VectorStore):
    """Documents in the index at `path`, which is made when the first are added.

    Every search sees the latest commit, whichever process made it. Threads can share a store.

    Parameters
    ----------
    metric, dtype
        For a new index; by default "cosine" and "float32". An index that exists must have any that is given.
    writable, options
        As in `engine.open`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        embedding: Embeddings,
        *,
        metric: str | None = None,
        dtype: Any = None,
        writable: bool = True,
        **options: Any,
    ) -> None:
        self.path, self._embedding = Path(os.path.abspath(path)), embedding
        self._dtype = None if dtype is None else stored_type(dtype)
        self._metric, self._writable, self._options = metric, writable, options
        self._index: Index | None = None
        self._opening = threading.Lock()
        if metric is not None:
            one_of(metric, "metric", METRICS)
        try:
            inspect.signature(opening.open).bind(path, writable, **options)
        except TypeError as error:
            raise InvalidInputError(f"The store {error}. Its options are those of engine.open.") from None
        self._latest()  # A wrong path or setting is told before any text is embedded.

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @property
    def index(self) -> Index | None:
        """For `count`, `backup`, `compact` and the like. None until there have been documents."""
        return self._latest()

    def close(self) -> None:
        if self._index is not None:
            self._index.close()

    def _latest(self) -> Index | None:
        if self._index is not None:
            self._index.refresh()
        elif not self._writable or is_index(self.path):
            with self._opening:
                self._index = self._index if self._index is not None else self._opened()
        return self._index

    def _opened(self) -> Index:
        index = opening.open(self.path, self._writable, **self._options)
        try:
            info = index.info
            if info.rows and not (info.has_keys and set(_ATTRIBUTES) <= set(info.attributes)):
                raise InvalidInputError(
                    f"{self.path} holds no documents: those have keys, and the attributes text and metadata."
                )
            dtype = info.dtype if self._dtype is None else self._dtype
            if (self._metric or info.metric, dtype) != (info.metric, info.dtype):
                raise InvalidInputError(
                    f"{self.path} has metric={info.metric!r} and dtype={info.dtype.name!r}. "
                    "Leave those out, or choose another path."
                )
        except BaseException:
            index.close()
            raise
        return index

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Add documents, or replace those with the same ids, all or none. Returns their ids."""
        if not self._writable:
            raise ReadOnlyIndexError(f"This store only reads. Open {self.path} with writable=True.")
        listed = [] if isinstance(texts, str) else list(texts)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in listed):
            raise InvalidInputError("texts must be a list of strings.")
        for name, values in (("metadatas", metadatas), ("ids", ids)):
            if isinstance(values, str):
                raise InvalidInputError(f"{name} must be a list, with an item for each text.")
            if values is not None and len(values) not in (0, len(listed)):
                raise InvalidInputError(f"There are {len(listed):,} texts, but {len(values):,} {name}.")
        given: Sequence[str | None] = ids if ids is not None and len(ids) else [None] * len(listed)
        keys: list[str] = [str(uuid.uuid4()) if key is None else key for key in given]
        keys, notes = as_keys(keys).to_pylist(), [] if metadatas is None else list(metadatas)
        # Of documents with one id, the last stays.
        rows = {
            key: {"text": text, "metadata": _metadata(notes[number] if notes else None, number)}
            for number, (key, text) in enumerate(zip(keys, listed, strict=True))
        }
        if rows:
            vectors = self._embedding.embed_documents([row["text"] for row in rows.values()])
            self._for_adding(len(vectors[0])).upsert(vectors, keys=list(rows), attributes=list(rows.values()))
        return keys

    def _for_adding(self, dimensions: int) -> Index:
        if self._index is None:
            dtype = "float32" if self._dtype is None else self._dtype
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not is_index(self.path):
                metric = self._metric or "cosine"
                building.create(self.path, dimensions, dtype=dtype, metric=metric, exist_ok=True).close()
            self._latest()
        assert self._index is not None
        return self._index

    def delete(
        self, ids: list[str] | None = None, *, filter: Any = None, params: Any = None, **kwargs: Any
    ) -> bool:
        """Delete documents by id or by a filter. Unknown ids are ignored."""
        if (ids is None) == (filter is None):
            raise InvalidInputError(
                "delete takes one of ids and filter=. For every document, pass filter={}."
            )
        if (index := self._latest()) is not None:
            index.delete(keys=ids, **condition(filter, params))
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        """Those that exist, in the order asked for."""
        if (index := self._latest()) is None or not (snapshot := index.snapshot).rows:
            return []
        found = snapshot.find_keys(as_keys(ids))
        return _documents(snapshot.columns(found[found >= 0]))

    def _search(self, vector: Any, k: int, filter: Any = None, params: Any = None, **options: Any) -> Any:
        """A result of `Index.search`, or None if there are no documents."""
        chosen, k = condition(filter, params), whole_number(k, "k", least=0)
        if (index := self._latest()) is None or not (k := min(k, len(index))):
            return None
        return index.search(vector, k, **chosen, **options)

    def similarity_search_with_score_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """The k nearest documents, each with its distance.

        `filter` is a dict of conditions on metadata, or SQL with `params`. The rest go to `Index.search`.
        """
        if (hits := self._search(embedding, k, **kwargs)) is None:
            return []
        return list(zip(_documents(hits.columns), hits.distances[hits.ids >= 0].tolist(), strict=True))

    def similarity_search_with_score(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        return self.similarity_search_with_score_by_vector(self._embedding.embed_query(query), k, **kwargs)

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[Document]:
        return [each for each, _ in self.similarity_search_with_score_by_vector(embedding, k, **kwargs)]

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, **kwargs)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        def relevance(distance: float) -> float:
            assert self._index is not None  # It has just been searched.
            greatest = {"cosine": 1.0, "inner_product": 0.0}.get(self._index.snapshot.settings.metric)
            return 1 / (1 + distance) if greatest is None else min(max(greatest - distance, 0.0), 1.0)

        return relevance

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        """Of the `fetch_k` nearest documents, k that are like the query and unlike each other."""
        if not 0 <= lambda_mult <= 1:
            raise InvalidInputError(f"lambda_mult must be from 0 to 1, not {lambda_mult!r}.")
        k = whole_number(k, "k", least=0)
        if (hits := self._search(embedding, max(k, whole_number(fetch_k, "fetch_k")), **kwargs)) is None:
            return []
        assert self._index is not None
        snapshot, ids, documents = self._index.snapshot, hits.ids[hits.ids >= 0], _documents(hits.columns)
        left = np.flatnonzero(snapshot.holds(ids))  # Another thread may have deleted some since.
        return [documents[left[at]] for at in _varied(embedding, snapshot.get(ids[left]), k, lambda_mult)]

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, **kwargs)

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """The store at `path=`, with these documents added."""
        store = cls(embedding=embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store


def _metadata(given: Any, number: int) -> str:
    if not isinstance(given, dict | None):
        raise InvalidInputError(f"The metadata of document {number} must be a dict, not {given!r:.60}.")
    return as_json(given or {}, f"The metadata of document {number}")


def _documents(table: Any) -> list[Document]:
    return [
        Document(text or "", id=key, metadata=json.loads(metadata or "{}"))
        for key, text, metadata in zip(
            *(table[name].to_pylist() for name in ("key", *_ATTRIBUTES)), strict=True
        )
    ]


def _varied(query: Any, rows: np.ndarray, k: int, weight: float) -> list[int]:
    """Maximal marginal relevance, by cosine similarity as in LangChain's other stores."""
    points = np.vstack([np.asarray(query, np.float64), rows])
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    points /= np.where(lengths, lengths, 1)
    relevance = scores = points[1:] @ points[0]
    redundancy, chosen = np.full(len(rows), -1.0), list[int]()
    for _ in range(min(k, len(rows))):
        chosen.append(int(scores.argmax()))
        redundancy = np.maximum(redundancy, points[1:] @ points[1 + chosen[-1]])
        scores = weight * relevance - (1 - weight) * redundancy
        scores[chosen] = -np.inf
    return chosen
