"""What a device can do. Templates and the compiler ask these questions, never the API's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """Rough speeds, for the cost model and for the floors that profiles show."""

    units: int = 16  # Multiprocessors or cores.
    bytes_per_us: float = 1e5
    flops_per_us: float = 1e6  # Plain fp32 arithmetic.
    matrix_flops_per_us: float = 1e6  # Half-precision products on the best matrix atom.
    dispatch_us: float = 5.0


@dataclass(frozen=True)
class Target:
    """The defaults are the portable budget that every supported GPU meets."""

    dialect: str
    architecture: str = ""

    max_threads: int = 128  # 1 on a CPU, whose workgroups are single threads.
    max_shared_bytes: int = 16 << 10
    max_buffers: int = 8
    max_binding_bytes: int = 128 << 20
    offset_alignment: int = 256
    max_grid: int = 65535
    # Mesa silently ends a thread's loops after this many iterations in total. 0: no limit.
    max_loop_iterations: int = 0

    subgroup_size: int = 0  # 0: no subgroup operations, or a size that is not fixed.
    vector_bytes: int = 16  # The widest load.
    vector_registers: int = 0  # SIMD registers of a CPU core.
    free_vector_access: bool = False  # Vector loads and stores may be unaligned and masked by lane.
    narrow_access: bool = False  # Memory can be read and written in units of 8 and 16 bits.
    int64: bool = False
    float64: bool = False
    atoms: tuple[str, ...] = ()  # Names in `lang.atoms.ATOMS`.
    dependent_launch: bool = False  # A kernel may start while its predecessor still runs.
    async_copy: bool = False
    tile_products: bool = False  # Four subgroups multiply tiles straight from shared memory.
    max_cluster: int = 1  # Workgroups that can store into each other's shared memory.
    fast_shared: bool = True  # False on Mali, whose shared memory is ordinary cached memory.
    readonly_buffers: bool = True  # False on Mali, whose GLSL compiler mishandles the qualifier.
    half_type: bool = False  # The language has a 16-bit float type.
    packed_dot: bool = False  # `dot4` is one instruction.

    texture_limits: tuple[tuple[str, tuple[int, int, int]], ...] = ()  # Largest size of each kind.
    max_textures: int = 4  # For one kernel.
    texture_storage: str = ""  # The kind of texture that holds tensors where it can; "": buffers.

    rates: Rates = Rates()

    @property
    def is_serial(self) -> bool:
        return self.max_threads == 1
