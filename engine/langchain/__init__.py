"""An index as a LangChain vector store. This needs the extra `langchain`.

filters.py  LangChain's dicts of conditions on metadata, as `where` and `params`
store.py    the store
"""

from engine.extras import import_extra

import_extra("langchain_core", "langchain")

from engine.langchain.store import NearpageVectorStore  # noqa: E402

__all__ = ["NearpageVectorStore"]
