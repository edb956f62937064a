"""A tiny NES game that keeps its state where Super Mario Bros. does. It draws nothing.

Start begins it. The player moves 1 pixel a frame, or 2 with B, and jumps for 48 frames when A goes
down. There is a pit in columns 10 and 11. A pipe and an enemy are only scenery. The flag is at
x = 384, and shows in RAM for a single frame.
"""

import re

# Zero page: $F0 the pad, $F1 the buttons that have just gone down, $F2 a countdown.
SOURCE = """
reset:    sei; ldx #$FF; txs; ldx #$00
clear:    lda #$00; sta $0000,x; sta $0700,x
          lda $C400,x; sta $0500,x; lda $C500,x; sta $0600,x
          inx; bne clear
          lda #$28; sta $0086; lda #$B0; sta $00CE              -- the player
          lda #$01; sta $00B5; sta $000F; sta $00B6             -- and an enemy
          lda #$06; sta $0016; lda #$70; sta $0087; lda #$B8; sta $00CF; lda #$F8; sta $0058
          lda #$08; sta $000E; lda #$03; sta $0772              -- as if on the title screen
idle:     lda #$80; sta $2000; jmp idle                         -- a frame for each interrupt

frame:    lda $00F0; eor #$FF; sta $00F1
          lda #$01; sta $4016; lda #$00; sta $4016; ldx #$08
button:   lda $4016; lsr; rol $00F0; dex; bne button
          lda $00F0; and $00F1; sta $00F1
          and #$10; beq started
          inc $0770; lda #$00; sta $0772; lda #$1E; sta $00F2   -- a second Start spoils the game
started:  lda $0770; cmp #$01; bne waiting
          lda $0772; bne steer
          dec $00F2; bne waiting
          lda #$03; sta $0772
waiting:  lda #$80; rti

steer:    lda #$00; sta $0057; sta $001A
          lda $00F0; and #$02; beq right
          dec $0086; lda #$E8; sta $0057
right:    lda $00F0; and #$01; beq jump
          lda #$18; sta $0057; jsr advance
          lda $00F0; and #$40; beq jump
          lda #$28; sta $0057; jsr advance
jump:     lda $001D; bne fly
          lda $00F1; and #$80; beq ground
          lda #$01; sta $001D; lda #$30; sta $00F2
fly:      lda $00F2; cmp #$19; bcc fall
          dec $00CE; dec $00CE; lda #$FE; jmp count
fall:     inc $00CE; inc $00CE; lda #$02
count:    sta $009F; lda #$01; sta $001D; dec $00F2; bne flag
          lda #$00; sta $001D; sta $009F
ground:   lda $006D; bne flag
          lda $0086; cmp #$A0; bcc flag; cmp #$B0; bcs flag
          lda #$02; sta $00B5
flag:     lda $001A; beq done
          lda #$03; sta $001D
done:     lda #$80; rti

advance:  inc $0086; bne near; inc $006D
near:     lda $006D; beq far; lda $0086; cmp #$80; bne far
          lda #$31; sta $001A
far:      rts
"""

# By the form of the operand: none, #$12, $1234, $1234,x, and a branch's label.
IMPLIED = {"sei": 0x78, "txs": 0x9A, "inx": 0xE8, "dex": 0xCA, "lsr": 0x4A, "rti": 0x40}
IMPLIED |= {"rts": 0x60}
IMMEDIATE = {"lda": 0xA9, "ldx": 0xA2, "and": 0x29, "eor": 0x49, "cmp": 0xC9}
ABSOLUTE = {"lda": 0xAD, "sta": 0x8D, "and": 0x2D, "inc": 0xEE, "dec": 0xCE, "rol": 0x2E}
ABSOLUTE |= {"jmp": 0x4C, "jsr": 0x20}
INDEXED = {"lda": 0xBD, "sta": 0x9D}
BRANCHES = {"bne": 0xD0, "beq": 0xF0, "bcc": 0x90, "bcs": 0xB0}
ORIGIN = 0xC000


def assemble(source):
    """The code and its labels. The first pass finds the labels, and the second uses them."""
    labels = {}
    for _ in range(2):
        code = bytearray()
        for statement in re.findall(r"\w+:|\w[^;\n]*", re.sub("--.*", "", source)):
            here = ORIGIN + len(code)
            if statement.endswith(":"):
                labels[statement[:-1]] = here
            else:
                code += encode(*statement.split(), here=here, labels=labels)
    return code, labels


def encode(name, operand="", *, here, labels):
    if not operand:
        return bytes([IMPLIED[name]])
    number = re.search(r"\$(\w+)", operand)
    value = int(number[1], 16) if number else labels.get(operand, here)
    if name in BRANCHES:
        return bytes([BRANCHES[name]]) + (value - here - 2).to_bytes(1, "little", signed=True)
    if operand.startswith("#"):
        return bytes([IMMEDIATE[name], value])
    opcodes = INDEXED if operand.endswith(",x") else ABSOLUTE
    return bytes([opcodes[name]]) + value.to_bytes(2, "little")


def tiles():
    cells = {(column, row): 0x54 for column in {*range(32)} - {10, 11} for row in (11, 12)}
    cells |= {(17, 9): 0x12, (18, 9): 0x13, (17, 10): 0x14, (18, 10): 0x15}
    pages = bytearray(512)
    for (column, row), tile in cells.items():
        pages[208 * (column // 16) + 16 * row + column % 16] = tile
    return pages


def write_rom(file, source=SOURCE):
    """An iNES image with 16 KiB of program and 8 KiB of blank patterns."""
    code, labels = assemble(source)
    program = (code.ljust(0x400, b"\0") + tiles()).ljust(0x4000 - 6, b"\0")
    for vector in ("frame", "reset", "reset"):
        program += labels[vector].to_bytes(2, "little")
    file.write_bytes(b"NES\x1a\x01\x01".ljust(16, b"\0") + program + bytes(0x2000))
    return file
