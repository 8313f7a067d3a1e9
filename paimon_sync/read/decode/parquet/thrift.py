"""Parquet's Thrift structs, for the metadata that pyarrow does not expose or cannot modify.

Structs and fields have the names of parquet.thrift. Undeclared fields are skipped when decoding,
and so are lost when encoding. The structs for reading are partial on purpose, because decoding
fewer fields is faster. Their `Full*` subclasses add what a rewritten footer must preserve.
"""

from typing import Any, ClassVar, NamedTuple, Self

from thrift.protocol.TBase import TBase
from thrift.protocol.TCompactProtocol import TCompactProtocolAccelerated
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

# Type
TYPE_NAMES = dict(
    enumerate(
        [
            "BOOLEAN",
            "INT32",
            "INT64",
            "INT96",
            "FLOAT",
            "DOUBLE",
            "BYTE_ARRAY",
            "FIXED_LEN_BYTE_ARRAY",
        ]
    )
)
INT96 = 3
FIXED_LEN_BYTE_ARRAY = 7
INTEGER_WIDTHS = {0: 1, 1: 4, 2: 8}  # bytes in statistics, for BOOLEAN, INT32 and INT64
# ConvertedType
CONVERTED_MAP = 1
CONVERTED_LIST = 3
# Encoding
DICTIONARY_ENCODINGS = (2, 8)  # PLAIN_DICTIONARY and RLE_DICTIONARY
DELTA_LENGTH_BYTE_ARRAY = 6
DELTA_BYTE_ARRAY = 7
# CompressionCodec
LZO = 3
# FieldRepetitionType
REPEATED = 2
# BoundaryOrder
ASCENDING = 1
DESCENDING = 2


class _TypeSpec(NamedTuple):
    """A field's `TType` and its type arguments, as they appear in `thrift_spec`."""

    ttype: int
    arguments: Any = None


BOOL = _TypeSpec(TType.BOOL)
I8 = _TypeSpec(TType.BYTE)
I32 = _TypeSpec(TType.I32)
I64 = _TypeSpec(TType.I64)
BYTES = _TypeSpec(TType.STRING, "BINARY")


class _FieldSpec(NamedTuple):
    field_id: int
    type: _TypeSpec


def define_field(field_id: int, field_type: _TypeSpec | type[ThriftStruct]) -> Any:
    return _FieldSpec(field_id, _to_type_spec(field_type))


def define_list_field(field_id: int, element_type: _TypeSpec | type[ThriftStruct]) -> Any:
    return _FieldSpec(field_id, _TypeSpec(TType.LIST, (*_to_type_spec(element_type), False)))


def _to_type_spec(field_type: _TypeSpec | type[ThriftStruct]) -> _TypeSpec:
    if isinstance(field_type, _TypeSpec):
        return field_type
    return _TypeSpec(TType.STRUCT, [field_type, field_type.thrift_spec])


class _CompactProtocol(TCompactProtocolAccelerated):  # type: ignore[misc]
    # Without its C extension, Thrift would decode the binary fields that it skips as UTF-8.
    readString = TCompactProtocolAccelerated.readBinary


class ThriftStruct(TBase):  # type: ignore[misc]
    """A struct in the compact protocol. A field that is absent from the bytes is None.

    A subclass inherits the fields of its bases, and may redeclare them.
    """

    thrift_spec: ClassVar[tuple[Any, ...]]

    def __init_subclass__(cls) -> None:
        inherited = (entry for base in cls.__bases__ for entry in getattr(base, "thrift_spec", ()))
        entries = {entry[0]: entry for entry in inherited if entry}
        fields = {name: spec for name, spec in vars(cls).items() if isinstance(spec, _FieldSpec)}
        for name, (field_id, field_type) in fields.items():
            entries[field_id] = (field_id, field_type.ttype, name, field_type.arguments, None)
            setattr(cls, name, None)
        cls.thrift_spec = tuple(map(entries.get, range(max(entries, default=0) + 1)))

    def __init__(self, **fields: object) -> None:
        """Set `fields`. The others keep the class default, None."""
        self.__dict__ = fields

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Decode the struct at the start of `content`."""
        struct = cls()
        length_limit = len(content)
        struct.read(_CompactProtocol(TMemoryBuffer(content), length_limit, length_limit))
        return struct

    def encode(self) -> bytes:
        buffer = TMemoryBuffer()
        self.write(_CompactProtocol(buffer))
        return buffer.getvalue()  # type: ignore[no-any-return]

    def copy_with(self, **fields: object) -> Self:
        """Return a shallow copy with `fields` replaced."""
        return type(self)(**vars(self) | fields)


class EmptyStruct(ThriftStruct):
    """Any of the structs that have no fields, such as `StringType` and `TypeDefinedOrder`."""


class DecimalType(ThriftStruct):
    scale = define_field(1, I32)
    precision = define_field(2, I32)


class TimeUnit(ThriftStruct):
    MILLIS = define_field(1, EmptyStruct)
    MICROS = define_field(2, EmptyStruct)
    NANOS = define_field(3, EmptyStruct)


class TimeType(ThriftStruct):
    """Also `TimestampType`, which has the same fields."""

    isAdjustedToUTC = define_field(1, BOOL)
    unit = define_field(2, TimeUnit)


class IntType(ThriftStruct):
    bitWidth = define_field(1, I8)
    isSigned = define_field(2, BOOL)


class VariantType(ThriftStruct):
    specification_version = define_field(1, I8)


class LogicalType(ThriftStruct):
    STRING = define_field(1, EmptyStruct)
    MAP = define_field(2, EmptyStruct)
    LIST = define_field(3, EmptyStruct)
    ENUM = define_field(4, EmptyStruct)
    DECIMAL = define_field(5, DecimalType)
    DATE = define_field(6, EmptyStruct)
    TIME = define_field(7, TimeType)
    TIMESTAMP = define_field(8, TimeType)
    INTEGER = define_field(10, IntType)
    UNKNOWN = define_field(11, EmptyStruct)
    JSON = define_field(12, EmptyStruct)
    BSON = define_field(13, EmptyStruct)
    UUID = define_field(14, EmptyStruct)
    FLOAT16 = define_field(15, EmptyStruct)
    VARIANT = define_field(16, VariantType)


class SchemaElement(ThriftStruct):
    """A leaf column or a group. A schema lists them depth first."""

    type: int | None = define_field(1, I32)
    type_length: int | None = define_field(2, I32)
    repetition_type: int | None = define_field(3, I32)
    name: bytes = define_field(4, BYTES)
    num_children: int | None = define_field(5, I32)
    converted_type: int | None = define_field(6, I32)
    scale: int | None = define_field(7, I32)
    precision: int | None = define_field(8, I32)
    field_id: int | None = define_field(9, I32)
    logicalType: LogicalType | None = define_field(10, LogicalType)


class SizeStatistics(ThriftStruct):
    unencoded_byte_array_data_bytes: int | None = define_field(1, I64)


class ColumnSizes(ThriftStruct):
    """The fields of `ColumnMetaData` that give the decoded size."""

    encodings: list[int] = define_list_field(2, I32)
    num_values: int = define_field(5, I64)
    total_uncompressed_size: int = define_field(6, I64)
    size_statistics: SizeStatistics | None = define_field(16, SizeStatistics)

    @property
    def can_repeat_bytes(self) -> bool:
        """Whether the values can be longer than their uncompressed pages."""
        return not {*DICTIONARY_ENCODINGS, DELTA_BYTE_ARRAY}.isdisjoint(self.encodings)

    @property
    def has_exact_size(self) -> bool:
        """Whether `size_statistics` is usable. Arrow's prefix encoder omits repeated values."""
        statistics = self.size_statistics
        has_size = statistics and statistics.unencoded_byte_array_data_bytes is not None
        return bool(has_size) and DELTA_BYTE_ARRAY not in self.encodings


class ChunkSizes(ThriftStruct):
    """The fields of `ColumnChunk` that give the decoded size."""

    meta_data: ColumnSizes = define_field(3, ColumnSizes)
    offset_index_offset: int | None = define_field(4, I64)
    offset_index_length: int | None = define_field(5, I32)


class RowGroupSizes(ThriftStruct):
    columns: list[ChunkSizes] = define_list_field(1, ChunkSizes)


class FileSizes(ThriftStruct):
    row_groups: list[RowGroupSizes] = define_list_field(4, RowGroupSizes)


class ColumnMetaData(ColumnSizes):
    type: int = define_field(1, I32)
    path_in_schema: list[bytes] = define_list_field(3, BYTES)
    codec: int = define_field(4, I32)
    total_compressed_size: int = define_field(7, I64)
    data_page_offset: int = define_field(9, I64)
    dictionary_page_offset: int | None = define_field(11, I64)

    @property
    def first_page_offset(self) -> int:
        return min(self.dictionary_page_offset or self.data_page_offset, self.data_page_offset)

    @property
    def can_read_as_dictionary(self) -> bool:
        """Whether pyarrow can read this BYTE_ARRAY chunk as a dictionary array."""
        return {DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY}.isdisjoint(self.encodings)


class ColumnChunk(ChunkSizes):
    file_offset: int = define_field(2, I64)
    meta_data: ColumnMetaData = define_field(3, ColumnMetaData)
    column_index_offset: int | None = define_field(6, I64)
    column_index_length: int | None = define_field(7, I32)


class RowGroup(ThriftStruct):
    columns: list[ColumnChunk] = define_list_field(1, ColumnChunk)
    total_byte_size: int = define_field(2, I64)
    num_rows: int = define_field(3, I64)


class FileMetaDataPrefix(ThriftStruct):
    """The fields at the start of a footer."""

    version: int = define_field(1, I32)
    schema: list[SchemaElement] = define_list_field(2, SchemaElement)


class FileMetaDataSuffix(ThriftStruct):
    """The fields after the schema. Readers use `created_by` to work around bugs of old writers."""

    num_rows: int = define_field(3, I64)
    row_groups: list[RowGroup] = define_list_field(4, RowGroup)
    created_by: bytes | None = define_field(6, BYTES)


class FileMetaData(FileMetaDataPrefix, FileMetaDataSuffix):
    pass


class Statistics(ThriftStruct):
    """`min` and `max` are deprecated: they compare bytes as signed."""

    max: bytes | None = define_field(1, BYTES)
    min: bytes | None = define_field(2, BYTES)
    null_count: int | None = define_field(3, I64)
    max_value: bytes | None = define_field(5, BYTES)
    min_value: bytes | None = define_field(6, BYTES)


class ColumnOrder(ThriftStruct):
    TYPE_ORDER: EmptyStruct | None = define_field(1, EmptyStruct)


class ColumnStatisticsFields(ThriftStruct):
    """The fields of `ColumnMetaData` that pruning needs."""

    type: int = define_field(1, I32)
    statistics: Statistics | None = define_field(12, Statistics)


class ChunkStatistics(ThriftStruct):
    meta_data: ColumnStatisticsFields = define_field(3, ColumnStatisticsFields)


class RowGroupStatistics(ThriftStruct):
    columns: list[ChunkStatistics] = define_list_field(1, ChunkStatistics)
    num_rows: int = define_field(3, I64)


class FileStatistics(ThriftStruct):
    row_groups: list[RowGroupStatistics] = define_list_field(4, RowGroupStatistics)
    column_orders: list[ColumnOrder] | None = define_list_field(7, ColumnOrder)


class PageLocation(ThriftStruct):
    offset: int = define_field(1, I64)
    compressed_page_size: int = define_field(2, I32)
    first_row_index: int = define_field(3, I64)


class OffsetIndex(ThriftStruct):
    page_locations: list[PageLocation] = define_list_field(1, PageLocation)


class OffsetIndexWithSizes(OffsetIndex):
    unencoded_byte_array_data_bytes: list[int] | None = define_list_field(2, I64)


class ColumnIndex(ThriftStruct):
    null_pages: list[bool] = define_list_field(1, BOOL)
    min_values: list[bytes] = define_list_field(2, BYTES)
    max_values: list[bytes] = define_list_field(3, BYTES)
    boundary_order: int = define_field(4, I32)
    null_counts: list[int] | None = define_list_field(5, I64)


class DataPageHeader(ThriftStruct):
    num_values: int = define_field(1, I32)
    encoding: int = define_field(2, I32)


class DataPageHeaderV2(ThriftStruct):
    num_values: int = define_field(1, I32)
    encoding: int = define_field(4, I32)


class PageHeader(ThriftStruct):
    data_page_header: DataPageHeader | None = define_field(5, DataPageHeader)
    data_page_header_v2: DataPageHeaderV2 | None = define_field(8, DataPageHeaderV2)


# The structs below are for footers that are written to storage. They preserve the metadata that
# other readers use for pruning and planning.


class FullStatistics(Statistics):
    is_max_value_exact = define_field(7, BOOL)
    is_min_value_exact = define_field(8, BOOL)
    nan_count = define_field(9, I64)


class PageEncodingStats(ThriftStruct):
    page_type = define_field(1, I32)
    encoding = define_field(2, I32)
    count = define_field(3, I32)


class FullSizeStatistics(SizeStatistics):
    repetition_level_histogram = define_list_field(2, I64)
    definition_level_histogram = define_list_field(3, I64)


class KeyValue(ThriftStruct):
    key = define_field(1, BYTES)
    value = define_field(2, BYTES)


class FullColumnMetaData(ColumnMetaData):
    statistics: FullStatistics | None = define_field(12, FullStatistics)
    encoding_stats = define_list_field(13, PageEncodingStats)
    size_statistics = define_field(16, FullSizeStatistics)


class FullColumnChunk(ColumnChunk):
    meta_data: FullColumnMetaData = define_field(3, FullColumnMetaData)


class FullRowGroup(RowGroup):
    columns: list[FullColumnChunk] = define_list_field(1, FullColumnChunk)
    file_offset: int = define_field(5, I64)
    total_compressed_size = define_field(6, I64)


class FullFileMetaData(FileMetaData):
    row_groups: list[FullRowGroup] = define_list_field(4, FullRowGroup)
    key_value_metadata = define_list_field(5, KeyValue)
    column_orders = define_list_field(7, ColumnOrder)
