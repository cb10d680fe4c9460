// The first sector of Bochs' disk. It enters long mode with 1 GB mapped to itself and AVX-512 on,
// reads the sectors that follow to 4 MB, and jumps to the program. `bare_linux.c` has the layout.
.code16
    cli
    xor %ax, %ax; mov %ax, %ds; mov %ax, %es; cld
    mov $0x1000, %di; mov $0x1800, %cx; rep stosw
    movl $0x2003, 0x1000; movl $0x3003, 0x2000
    mov $0x3000, %di; mov $0x83, %eax
1:  mov %eax, (%di); add $0x200000, %eax; add $8, %di; cmp $0x4000, %di; jb 1b
    mov $0x1000, %eax; mov %eax, %cr3
    mov $0x40620, %eax; mov %eax, %cr4                  // PAE, FXSR, XSAVE
    mov $0xc0000080, %ecx; rdmsr; or $0x101, %eax; wrmsr  // long mode, and `syscall`
    xor %ecx, %ecx; xor %edx, %edx; mov $0xe7, %eax; xsetbv
    lgdt table
    mov $0x80000033, %eax; mov %eax, %cr0
    ljmp $8, $long_mode
.code64
long_mode:
    mov $0x400000, %edi; mov %edi, %esp; mov $1, %ebx
2:  mov $0x1f2, %dx; mov $1, %al; out %al, %dx
    mov %ebx, %eax; or $0xe0000000, %eax
3:  inc %dx; out %al, %dx; shr $8, %eax; cmp $0x1f6, %dx; jb 3b
    inc %dx; mov $0x20, %al; out %al, %dx
4:  in %dx, %al; and $0x88, %al; cmp $8, %al; jne 4b
    mov $0x1f0, %dx; mov $256, %ecx; rep insw
    inc %ebx; cmp 0x7d88, %ebx; jbe 2b
    jmp *0x7d80
descriptors: .quad 0, 0x00209a0000000000, 0x0000920000000000
table: .word 23; .long descriptors
.org 510
.word 0xaa55
