// As much of Linux as a static program needs to read its input and one file, and to write its output.
// It is linked into the program, which `boot.S` starts at `boot`. The output is left on the disk.
#include <elf.h>
#include <errno.h>
#include <sys/syscall.h>

typedef struct { char *next, *end; } File;
// `__init__.py` writes this into the first sector.
#define GIVEN ((struct { long entry, sectors; File input, file; char *heap; } *)0x7d80)
// It starts with the exit status and the count of bytes.
#define OUTPUT ((long *)0x30000000)

static void move(void *to, const void *from, long count) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
}
static void put(short port, char x) { __asm__ volatile("out %0, %1" : : "a"(x), "d"(port)); }
static void set_register(int number, long x) { __asm__ volatile("wrmsr" : : "c"(number), "a"(x), "d"(x >> 32)); }

static void wait_for_disk(char wanted) {
    char status;
    do __asm__ volatile("in %1, %0" : "=a"(status) : "d"((short)0x1f7));
    while ((status & 0x88) != wanted);
}

static void shut_down(void) {
    const long *from = OUTPUT;
    for (long sector = 0; sector * 512 < 16 + OUTPUT[1]; sector++) {
        long words = 256;
        put(0x1f2, 1);
        for (int i = 0; i < 4; i++) put(0x1f3 + i, (sector | 0xe0000000) >> 8 * i);
        put(0x1f7, 0x30), wait_for_disk(8);
        __asm__ volatile("rep outsw" : "+S"(from), "+c"(words) : "d"((short)0x1f0) : "memory");
        wait_for_disk(0);
    }
    for (const char *letter = "Shutdown"; *letter; letter++) put(0x8900, *letter);
}

long serve(long first, char *data, long count, long number) {
    File *file = first ? &GIVEN->file : &GIVEN->input;
    switch (number) {
    case SYS_openat: return 3;
    case SYS_close: case SYS_mprotect: return 0;
    case SYS_arch_prctl: return set_register(0xc0000100, (long)data), 0;
    case SYS_brk: return (long)(GIVEN->heap = first && first < (long)OUTPUT ? (char *)first : GIVEN->heap);
    case SYS_read:
        if (count > file->end - file->next) count = file->end - file->next;
        return move(data, file->next, count), file->next += count, count;
    case SYS_write: return move((char *)(OUTPUT + 2) + OUTPUT[1], data, count), OUTPUT[1] += count, count;
    case SYS_exit_group: OUTPUT[0] = first, shut_down();
    }
    return -ENOSYS;
}

void on_syscall(void), _start(void);
__asm__("on_syscall: sub $128, %rsp;"
        ".irp r, rcx, rdi, rsi, rdx, r8, r9, r10; push %\\r; .endr;"
        "mov %rax, %rcx; call serve;"
        ".irp r, r10, r9, r8, rdx, rsi, rdi, rcx; pop %\\r; .endr;"
        "add $128, %rsp; jmp *%rcx");

void boot(void) {
    const long stack[] = {1, (long)"program", 0, 0, AT_PAGESZ, 4096, AT_RANDOM, 0x7c00, AT_NULL, 0};
    set_register(0xc0000081, 8L << 32), set_register(0xc0000082, (long)on_syscall);
    __asm__ volatile("mov %0, %%rsp; jmp _start" : : "r"(stack), "d"(0L), "m"(stack));
}
