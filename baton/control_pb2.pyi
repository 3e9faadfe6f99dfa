from baton import worker_pb2 as _worker_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Standing(_message.Message):
    __slots__ = ("hello", "draining", "switched", "build", "age_s")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    SWITCHED_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    hello: _worker_pb2.Hello
    draining: bool
    switched: bool
    build: str
    age_s: float
    def __init__(self, hello: _Optional[_Union[_worker_pb2.Hello, _Mapping]] = ..., draining: bool = ..., switched: bool = ..., build: _Optional[str] = ..., age_s: _Optional[float] = ...) -> None: ...

class Complied(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Draining(_message.Message):
    __slots__ = ("timeout_s", "next_role")
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    NEXT_ROLE_FIELD_NUMBER: _ClassVar[int]
    timeout_s: float
    next_role: str
    def __init__(self, timeout_s: _Optional[float] = ..., next_role: _Optional[str] = ...) -> None: ...

class Drained(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Inquiry(_message.Message):
    __slots__ = ("topic", "argument")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    topic: str
    argument: str
    def __init__(self, topic: _Optional[str] = ..., argument: _Optional[str] = ...) -> None: ...

class Findings(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: bytes
    def __init__(self, json: _Optional[bytes] = ...) -> None: ...
