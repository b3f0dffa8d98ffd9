/* The weights and constants, as read-only data. They are used where the loader maps them. */
#pragma once

#ifdef __wasm__
static const _Alignas(MB_LINE) unsigned char mb_image[] = {
#embed MB_IMAGE_FILE if_empty(0)
};
#else
/* The assembler copies the file as it is, where the compiler would take many times its size in memory. */
#if defined(__APPLE__)
#define MB_READ_ONLY ".section __TEXT,__const"
#elif defined(_WIN32)
#define MB_READ_ONLY ".section .rdata,\"dr\""
#else
#define MB_READ_ONLY ".section .rodata.mb_image,\"a\""
#endif
__asm__(MB_READ_ONLY "\n.balign 64\nmb_image:\n.incbin \"" MB_IMAGE_FILE "\"\n.byte 0\n.text");
extern __attribute__((visibility("hidden"))) const unsigned char mb_image[] __asm__("mb_image");
#endif
