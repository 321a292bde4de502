//go:build !purego

#include "go_asm.h"
#include "textflag.h"

// Go's assembler lacks AMX, so these give the bytes. Registers go by their numbers.
#define rCX 1
#define rDX 2
#define rBX 3
#define rSI 6
#define rDI 7
#define VEX(prefix, opcode) BYTE $0xc4; BYTE $0xe2; BYTE $(prefix); BYTE $(opcode)
#define ROWS(tile, base, pitch, offset) BYTE $(0x44+8*tile); BYTE $(8*pitch+base); BYTE $(offset)
#define LDTILECFG_AX VEX(0x78, 0x49); BYTE $0x00
#define TILERELEASE VEX(0x78, 0x49); BYTE $0xc0
#define TILELOADD(tile, base, pitch, offset) VEX(0x7b, 0x4b); ROWS(tile, base, pitch, offset)
#define TILELOADDT1(tile, base, pitch, offset) VEX(0x79, 0x4b); ROWS(tile, base, pitch, offset)
#define TILESTORED(tile, base, pitch, offset) VEX(0x7a, 0x4b); ROWS(tile, base, pitch, offset)
#define TDPBF16PS(c, a, b) VEX(0x7a-8*b, 0x5c); BYTE $(0xc0+8*c+a)

// Palette 1, with eight tiles of 16 rows of 64 bytes.
DATA tileShapes<>+0(SB)/8, $1
DATA tileShapes<>+16(SB)/8, $0x0040004000400040
DATA tileShapes<>+24(SB)/8, $0x0040004000400040
DATA tileShapes<>+48(SB)/8, $0x1010101010101010
GLOBL tileShapes<>(SB), RODATA|NOPTR, $64

// Tiles 0 to 3 are the sums, 4 and 5 are from A, and 6 and 7 from B. A goroutine may
// change threads between calls, so each call sets the tiles up and gives them back.

// func amxTiles(p *tileProduct)
TEXT ·amxTiles(SB), NOSPLIT, $0-8
	LEAQ tileShapes<>(SB), AX
	LDTILECFG_AX
	MOVQ p+0(FP), AX
	MOVQ tileProduct_B(AX), R8
	MOVQ tileProduct_Next(AX), R13
	XORQ R9, R9 // the block's first column, in bytes
	MOVQ tileProduct_Panels(AX), R10

block:
	MOVQ tileProduct_Init(AX), SI
	ADDQ R9, SI
	MOVQ tileProduct_InitRow(AX), CX
	SHLQ $2, CX
	TILELOADD(0, rSI, rCX, 0)
	TILELOADD(1, rSI, rCX, 64)
	LEAQ (SI)(CX*8), SI
	LEAQ (SI)(CX*8), SI
	TILELOADD(2, rSI, rCX, 0)
	TILELOADD(3, rSI, rCX, 64)

	MOVQ tileProduct_ARow(AX), CX
	SHLQ $2, CX
	MOVQ tileProduct_BRow(AX), DX
	SHLQ $2, DX
	MOVQ tileProduct_A(AX), SI
	LEAQ (SI)(CX*8), BX
	LEAQ (BX)(CX*8), BX
	MOVQ R9, DI
	ANDQ $128, DI
	ADDQ R8, DI
	MOVQ tileProduct_Depth(AX), R11

step:
	TILELOADD(4, rSI, rCX, 0)
	TILELOADDT1(6, rDI, rDX, 0)
	TDPBF16PS(0, 4, 6)
	TILELOADDT1(7, rDI, rDX, 64)
	TDPBF16PS(1, 4, 7)
	TILELOADD(5, rBX, rCX, 0)
	TDPBF16PS(2, 5, 6)
	TDPBF16PS(3, 5, 7)
	ADDQ $64, SI
	ADDQ $64, BX
	LEAQ (DI)(DX*8), DI
	LEAQ (DI)(DX*8), DI
	SUBQ $16, R11
	JG   step

	// The second block of a panel ends where the next panel's second begins.
	LEAQ    -128(DI), DI
	TESTQ   $128, R9
	CMOVQNE DI, R8

	MOVQ tileProduct_C(AX), SI
	ADDQ R9, SI
	MOVQ tileProduct_CRow(AX), CX
	SHLQ $2, CX
	TILESTORED(0, rSI, rCX, 0)
	TILESTORED(1, rSI, rCX, 64)
	LEAQ (SI)(CX*8), SI
	LEAQ (SI)(CX*8), SI
	TILESTORED(2, rSI, rCX, 0)
	TILESTORED(3, rSI, rCX, 64)

	// Prefetch two rows of the next A.
	MOVQ tileProduct_NextStep(AX), DX
	MOVQ tileProduct_Depth(AX), R11
	MOVQ R13, SI
	LEAQ (R13)(DX*2), R13

ahead:
	PREFETCHT1 (SI)
	PREFETCHT1 (SI)(DX*1)
	ADDQ       $64, SI
	SUBQ       $16, R11
	JG         ahead

	ADDQ $128, R9
	DECQ R10
	JG   block
	TILERELEASE
	RET
